"""Cheap forms of the behaviours in benchmarks/planning.py: two layouts a case, where that has many."""

import hlotool

SAMPLE = "planned_transformer.py"
FIXED = {"model": ["8b"], "recompute": ["layer"]}
UNUSED = {"data": [1], "pipeline": [1], "expert": [1], "context": [1]}


def test_the_choice_follows_the_batch_and_the_sequence(samples, monkeypatch):
    monkeypatch.syspath_prepend(samples)
    cases = {"large": (512, 1024), "small": (512, 64), "long": (32768, 16)}

    def build(mesh, case):
        import planned_transformer

        assert mesh.shape["context"] == 1 or case == "long"
        sequence, batch = cases[case]
        return planned_transformer.build(mesh, model="8b", sequence=sequence, batch=batch, recompute="layer")

    axes = {
        "data": [1],
        "pipeline": [1],
        "fsdp": [64, 16],
        "expert": [1],
        "context": [1, 4],
        "tensor": [1, 4],
    }
    plan = hlotool.plan(build, axes=axes, choices={"case": list(cases)}, chip="v5p", topology="4x4x4", jobs=1)
    best = {e.candidate.choices["case"]: e.candidate.name(e.candidate.choices) for e in reversed(plan.ranked)}
    assert best == {"large": "fsdp=64", "small": "fsdp=16 tensor=4", "long": "fsdp=16 context=4"}


def test_tensor_traffic_stays_on_the_chip_and_off_the_network_between_slices(samples):
    axes = UNUSED | {"data": [8], "fsdp": [1], "tensor": [2]}
    choices = FIXED | {"model": ["1b"], "batch": [64]}
    plan = hlotool.plan(
        samples / SAMPLE, axes=axes, choices=choices, chip="7x", topology="2x2x1", slices=2, jobs=1
    )
    best, worst = plan.ranked[0], plan.ranked[-1]
    assert (best.candidate.across_slices, best.candidate.on_chip) == ({"data": 2}, "tensor")
    assert worst.candidate.across_slices == {"tensor": 2}
    assert "on tensor between slices" in worst.reason
