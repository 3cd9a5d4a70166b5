"""What a release offered keeps working, and what it stored opens whole. Never edit a release's folder."""

import json
import pkgutil
import shutil
import tomllib
from dataclasses import asdict
from pathlib import Path

import pytest

import hlotool
from hlotool.machine.chip import load_chip
from hlotool.tools.plan.journal import Journal
from tests.released import surface

RELEASE = Path(__file__).parent / "0.1.0"
OFFERED = json.loads((RELEASE / "surface.json").read_text())
MODEL_OPTIONS = {
    "chip": "v6e",
    "topology": "2x2",
    "mesh": "2,2",
    "slices": 1,
    "collectives": "blocking",
    "vmem_limit": "64MiB",
    "trip_counts": {},
    "custom_calls": {"opaque": {"flops": 4e9, "hbm_bytes": 1e6}},
    "group_imbalance": 1.5,
    "attention_window": 1024,
}
# Their keys are names of resources, families or waits, which follow the estimate.
KEYED_BY_DATA = {"breakdown", "by_family", "waits"}


@pytest.fixture(scope="module")
def step():
    return hlotool.load(surface.STEP)


def positional(parameters):
    return [name for name, (kind, _) in parameters.items() if kind.startswith("POSITIONAL")]


@pytest.mark.parametrize("name", OFFERED["parameters"])
def test_calls_still_bind(name):
    old, new = OFFERED["parameters"][name], surface.parameters(name)
    assert positional(new)[: len(positional(old))] == positional(old)
    kinds = {kind for kind, _ in new.values()}
    for parameter, (kind, _) in old.items():
        if kind.startswith("VAR_"):
            assert kind in kinds
        elif kind == "KEYWORD_ONLY":
            assert parameter in new or "VAR_KEYWORD" in kinds, parameter
    for parameter, (kind, required) in new.items():
        if required and not kind.startswith("VAR_"):
            assert old.get(parameter) == [kind, True], f"{parameter} has become required"


@pytest.mark.parametrize("command", OFFERED["flags"])
def test_flags_are_still_taken(command):
    today = surface.flags(command)
    for flag, (takes_value, repeats, choices) in OFFERED["flags"][command].items():
        assert flag in today
        assert today[flag][0] == takes_value, flag
        assert today[flag][1] or not repeats, flag
        assert not today[flag][2] or set(choices) <= set(today[flag][2]), flag


@pytest.mark.parametrize("function", ["estimate", "optimize", "run_passes", "whatif"])
def test_model_options_are_still_taken(step, function):
    extra = {"axes": ["vmem"]} if function == "whatif" else {}
    assert getattr(hlotool, function)(step, **MODEL_OPTIONS, **extra) is not None


def test_results_keep_their_members(step, faults):
    estimate = hlotool.estimate(step, as_is=True)
    (dot,) = step.find("dot")
    memory = pkgutil.resolve_name("hlotool.costmodel.memory:peak_memory")(step)
    kernels = pkgutil.resolve_name("hlotool.costmodel.kernels:kernel_works")(
        hlotool.load(faults / "pallas_no_cost.hlo"), pkgutil.resolve_name("hlotool.xla.kernels:read_kernel")
    )
    change = hlotool.diff(step, hlotool.load(surface.INPUTS / "wider.hlo"), as_is=True)
    comparison = hlotool.compare(surface.INPUTS / "profile.trace.json", step)
    members = [
        (step, "name attrs entry computations is_scheduled num_partitions replica_count"),
        (step.entry, "name module instructions parameters root graph"),
        (dot, "name opcode shape computation operands users control_predecessors is_root callees line attrs backend_config"),
        (dot.shape, "dtype dims rank layout is_tuple elements element_count size_bytes unpadded_bytes memory_space"),
        (hlotool.HloError("bad"), "source line column hint"),
        (estimate, "step_seconds step_seconds_range chip devices stage matmul_flops vector_flops utilisation hbm_bytes"),
        (estimate, "peak_hbm_bytes fits_hbm exposed_collective_seconds breakdown assumptions unmodelled ops to_dict"),
        (estimate.ops[0], "name runs resource seconds exposed_seconds instruction"),
        (estimate.unmodelled[0], "name reason"),
        (hlotool.findings(estimate)[0], "kind title remedy instruction_names source scope gain_seconds gain_bytes"),
        (memory, "peak_bytes peak_instruction buffers profile"),
        (memory.buffers[0], "instruction shape bytes unpadded_bytes kind"),
        (*kernels.values(), "matmuls matmul_flops vector_ops transcendentals cross_lane_elements hbm_bytes remote_bytes"),
        (*kernels.values(), "first_block_bytes last_block_bytes steps active_steps parallel vmem_bytes core assumptions"),
        (change, "delta_seconds changes to_dict"),
        (change.changes[0], "details"),
        (comparison, "time_weighted_error covered_share ops to_dict"),
        (comparison.ops[0], "predicted_seconds"),
        (hlotool.whatif(step, axes=["vmem"]), "fastest cheapest to_dict"),
    ]  # fmt: skip
    missing = [
        f"{type(result).__name__}.{name}"
        for result, names in members
        for name in names.split()
        if not hasattr(result, name)
    ]
    assert missing == []


def test_a_pass_keeps_its_context(step):
    seen = {}

    def ask(module, context):
        (dot,) = module.find("dot")
        cost = context.cost.op(dot)
        seen.update(flops=cost.matmul_flops, force=context.force, machine=context.machine)
        assert cost.resource == "mxu" and cost.hbm_bytes > 0
        assert 0 < cost.seconds < context.cost.seconds(module.entry)
        assert context.cost.fused([dot]).matmul_flops == cost.matmul_flops

    hlotool.optimize(step, [ask])
    assert (seen["flops"], seen["force"]) == (2 * 4096**3, False)


def paths(value, path=""):
    """Every key of a report with the type of its value, such as `.ops[].name: str`."""
    if isinstance(value, list):
        return {found for item in value for found in paths(item, f"{path}[]")}
    if isinstance(value, dict) and path.rpartition(".")[2] not in KEYED_BY_DATA:
        return {
            found for key, item in value.items() for found in {f"{path}.{key}", *paths(item, f"{path}.{key}")}
        }
    if value is None or path.endswith("[]"):
        return set()
    return {f"{path}: {'number' if type(value) in (int, float) else type(value).__name__}"}


@pytest.mark.parametrize("name", surface.REPORTS)
def test_reports_keep_their_keys(name, tmp_path):
    search = shutil.copy(RELEASE / "search.jsonl", tmp_path)
    stored, today = json.loads((RELEASE / f"{name}.json").read_text()), surface.report(name, search)
    assert paths(stored) - paths(today) == set()
    assert Path(search).read_text().startswith((RELEASE / "search.jsonl").read_text())


def test_a_saved_search_opens_whole(tmp_path):
    journal = Journal(Path(shutil.copy(RELEASE / "search.jsonl", tmp_path)))
    refused, timed = map(json.loads, (RELEASE / "search.jsonl").read_text().splitlines()[1:])
    assert journal.find(refused["key"])[0].trial.reason == "one head doesn't divide"
    figures = json.loads(json.dumps(asdict(journal.find(timed["key"])[0].trial.figures)))
    assert figures.items() >= timed["trial"]["figures"].items()


@pytest.mark.parametrize("path", sorted(RELEASE.glob("*.chip.toml")), ids=lambda path: path.name)
def test_a_chip_file_opens_whole(path, step):
    chip = load_chip(path)
    for field, stored in tomllib.loads(path.read_text()).items():
        if field not in ("format", "base"):
            value = stored["value"] if isinstance(stored, dict) else stored
            assert (
                (set(getattr(chip, field)) == set(value))
                if isinstance(value, list)
                else getattr(chip, field) == value
            )
    assert hlotool.estimate(step, chip=path).step_seconds > 2 * 4096**3 / 918e12


def test_a_golden_file_still_matches(step, hlo_golden, request):
    if request.config.getoption("--update-hlo-golden"):
        pytest.skip("a release's file is never written again")
    hlo_golden(step, RELEASE / "golden.hlo")


def test_the_comment_still_gives_the_machine(step):
    report = hlotool.estimate(step).to_dict()
    assert [report[key] for key in ("chip", "topology", "slices", "vmem_limit_bytes")] == [
        "v6e",
        "2x2",
        1,
        2**26,
    ]
