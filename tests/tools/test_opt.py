from dataclasses import dataclass
from typing import Literal

import pytest

import hlotool
from hlotool.compiler.stages import predict
from hlotool.hlo import verify
from hlotool.passes import Fusion, Schedule
from hlotool.passes.choosing import choose_passes
from hlotool.rewrite.options import parse_options
from hlotool.tools.analyze.modelling import cost_model
from tests.fixtures.texts import MATMUL, module_of, opcodes_in

PROGRAM = """
    x = f32[1024,1024] parameter(0)
    y = f32[1024,1024] parameter(1)
    root = f32[1024,1024] sqrt(y)
    ROOT r = f32[1024,1024] divide(x, root)"""


def use_rsqrt(module):
    for divide in module.find("divide"):
        x, root = divide.operands
        b = hlotool.Builder(divide.computation, like=divide)
        divide.computation.replace(divide, b.op("multiply", x, b.op("rsqrt", *root.operands)))


@dataclass(frozen=True)
class UseRsqrt(hlotool.Pass):
    enabled: bool = True
    least: int | None = None
    mode: Literal["fast", "exact"] = "fast"

    def run(self, module, context):
        if not self.enabled:
            context.declined(module.entry.root, "it is switched off")
            return
        context.changed(module.entry.root, "became a multiply", context.cost.op(module.entry.root).seconds)
        use_rsqrt(module)


@pytest.mark.parametrize(
    "given", [use_rsqrt, UseRsqrt, UseRsqrt(), lambda module, context: use_rsqrt(module)]
)
def test_a_pass_is_a_function_a_class_or_an_instance(given):
    module = module_of(PROGRAM)
    before = str(module)
    assert opcodes_in(hlotool.optimize(module, [given, "dce"], chip="v6e").entry) == {
        "rsqrt": 1,
        "multiply": 1,
    }
    assert str(module) == before


@pytest.mark.parametrize("passes", [[], "none", ["dce"]])
def test_the_result_is_a_new_module_even_if_nothing_changed(passes):
    module = module_of(PROGRAM)
    result = hlotool.optimize(module, passes)
    assert result is not module
    assert str(result) == str(module)


def test_the_report_holds_what_each_pass_said():
    first, second = hlotool.run_passes(
        module_of(PROGRAM), [UseRsqrt(enabled=False), UseRsqrt], chip="v6e"
    ).passes
    assert (first.name, first.changed, first.seconds) == ("UseRsqrt", False, None)
    assert [(remark.instruction, remark.text) for remark in first.refusals] == [("r", "it is switched off")]
    assert second.changed
    assert second.changes[0].gain_seconds > 0


def test_options_are_read_by_their_declared_types():
    text = "fusion(multi-output=false, max_instructions=8),schedule(memory_limit=2GiB)"
    assert choose_passes(text) == [
        Fusion(multi_output=False, max_instructions=8),
        Schedule(memory_limit=2 << 30),
    ]
    assert parse_options("least=none,mode=exact", UseRsqrt, "p") == {"least": None, "mode": "exact"}
    with pytest.raises(hlotool.HloError, match="Give fast; or exact"):
        parse_options("mode=slow", UseRsqrt, "p")


def misshape(module):
    module.entry["root"].shape = hlotool.Shape.parse("f32[3]")


def tie_a_knot(module):
    module.entry["root"].set_operands([module.entry.root])


def crash(module):
    raise KeyError("lost")


@pytest.mark.parametrize(
    ("culprit", "message"),
    [
        (misshape, "the pass misshape left an invalid module: root"),
        (tie_a_knot, "the pass tie_a_knot left an invalid module: .* cycle"),
        (crash, r"test_opt.py, line \d+: the pass crash failed: KeyError: 'lost'"),
    ],
)
def test_the_guilty_pass_is_named(culprit, message):
    with pytest.raises(hlotool.HloError, match=message):
        hlotool.optimize(module_of(PROGRAM), ["dce", culprit, "fusion"])


def test_dumps_include_the_faulty_module(tmp_path):
    with pytest.raises(hlotool.HloError):
        hlotool.optimize(module_of(PROGRAM), ["cse", misshape], dump_to=tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        "00-input.hlo",
        "01-cse.hlo",
        "02-misshape.hlo",
    ]
    assert "f32[3]" in (tmp_path / "02-misshape.hlo").read_text()


def test_a_dataflow_pass_that_does_nothing_leaves_a_compiled_module_compiled(faults):
    class Look(hlotool.Pass):
        needs_dataflow = True

        def run(self, module, context):
            context.declined(module.entry.root, f"saw a {module.entry.root.opcode}")

    module = hlotool.load(faults / "exposed_all_gather.hlo")
    result = hlotool.run_passes(module, Look, chip="v6e")
    assert result.passes[0].refusals[0].text == "saw a dot"
    assert str(result.module) == str(module)


@pytest.mark.parametrize("name", ["mlp.partitioned", "mlp.compiled", "ffn_sequence_parallel.partitioned"])
def test_the_default_pipeline_is_never_worse(name, samples):
    module = hlotool.load(samples / f"dumps/{name}.hlo.xz")
    result = hlotool.parse(str(hlotool.optimize(module)))
    assert hlotool.estimate(result).step_seconds <= hlotool.estimate(module).step_seconds


def test_the_default_pipeline_drops_a_pass_that_loses(monkeypatch):
    def slow_down(self, module, context):
        b = hlotool.Builder(module.entry)
        module.entry.root = b.op("negate", b.op("opt-barrier", b.op("negate", module.entry.root)))

    monkeypatch.setattr("hlotool.passes.overdecompose.OverDecompose.run", slow_down)
    result = hlotool.run_passes(module_of(PROGRAM), chip="v6e")
    assert not result.module.find("negate")
    assert "Only fusion, schedule ran." in result.notes[0]
    assert hlotool.optimize(module_of(PROGRAM), force=True, chip="v6e").find("negate")


def test_predict_fuses_and_schedules_a_copy_and_says_so():
    module = module_of(PROGRAM)
    before, cost = str(module), cost_model(module, chip="v6e")
    ready, notes = predict(module, cost)
    assert ready.is_scheduled
    assert opcodes_in(ready.entry) == {"fusion": 1}
    assert "fused and scheduled" in notes[0]
    assert str(module) == before
    assert predict(module, cost, as_is=True) == (module, [])
    assert predict(ready, cost) == (ready, [])


@pytest.mark.parametrize(("precision", "dtype"), [("default", "bf16"), ("highest", "f32")])
def test_an_estimate_gathers_in_bf16_what_the_mxu_would_round(precision, dtype):
    module = module_of(
        f"""x = f32[1024,2048] parameter(0)
        shard = f32[1024,2048] parameter(1)
        w = f32[2048,2048] all-gather(shard), channel_id=1, replica_groups={{{{0,1}}}}, dimensions={{0}},
            use_global_device_ids=true
        ROOT r = f32[1024,2048] dot(x, w), {MATMUL}, operand_precision={{{precision},{precision}}}""",
        devices=2,
    )
    scheduled = hlotool.parse(str(hlotool.optimize(module, "fusion,schedule", chip="v5p")))
    assert "bf16" not in str(scheduled)
    for each in (module, scheduled):
        ready, notes = predict(each, cost_model(each, chip="v5p"))
        verify(ready)
        assert ready.find("dot")[0].operands[1].shape.dtype == dtype
        assert any("bf16" in note for note in notes) == (dtype == "bf16")


def test_a_sparsecore_call_that_gets_its_operand_late_is_decomposed(assert_same_results):
    gather = """gather {
      shard = f32[4,8] parameter(0)
      ROOT whole = f32[8,8] all-gather(shard), dimensions={0}, channel_id=1, replica_groups={{0,1}},
        use_global_device_ids=true
    }, execution_thread="sparsecore" """
    module = module_of(
        """x = f32[4,8] parameter(0)
        w = f32[8,8] parameter(1)
        s = ((), (), u32[]) custom-call-start(), async_execution_thread="sparsecore",
          custom_call_target="any", called_computations={gather}
        u = ((f32[4,8]), f32[8,8], u32[]) custom-call-update(s, x)
        d = f32[8,8] custom-call-done(u)
        ROOT y = f32[8,8] dot(d, w), lhs_contracting_dims={1}, rhs_contracting_dims={0}""",
        gather,
        devices=2,
        header=", is_scheduled=true",
    )
    rings = hlotool.optimize(module, "decompose-collectives", force=True, chip="7x")
    assert rings.find("collective-permute")
    assert_same_results(module, rings)
    assert str(hlotool.optimize(module, "dce", chip="7x")) == str(module)


@pytest.mark.parametrize(
    "options",
    [
        {"chip": "v5p", "topology": "1x2x2"},
        {"chip": "v6e-4", "vmem_limit": "64MiB", "collectives": "blocking"},
        {"chip": "v5p", "flags": "--xla_tpu_enable_sparse_core_collective_offload_all_gather=true"},
    ],
)
def test_the_output_keeps_the_machine_that_it_was_planned_for(options):
    module = module_of(PROGRAM, devices=4)
    module.hints = {"chip": "v4", "topology": "2x2x1", "vmem_limit": "8MiB"}
    planned = hlotool.run_passes(module, "fusion", **options)
    again, wanted = (
        hlotool.estimate(hlotool.parse(str(planned.module))),
        cost_model(module, **options).machine,
    )
    for fact in ("chip", "topology", "vmem_limit", "collectives", "flags"):
        assert getattr(again.machine, fact) == getattr(wanted, fact)
    assert again.step_seconds == planned.seconds[1]


def test_what_xla_redoes_gains_only_as_written():
    result = hlotool.run_passes(module_of(PROGRAM), "fusion,schedule", chip="v6e")
    fusion = result.passes[0]
    assert fusion.seconds[1] < fusion.seconds[0]
    assert result.seconds == fusion.seconds_once_compiled == (result.seconds_as_written[0],) * 2
    assert result.seconds_as_written[1] == hlotool.estimate(result.module).step_seconds


@pytest.mark.parametrize("before", [[], ["fusion"]])
def test_what_xla_does_anyway_gains_only_as_written(before, samples):
    sums = "".join(
        f"p{n} = f32[128] parameter({n})\n"
        f"s{n} = f32[128] all-reduce(p{n}), replica_groups={{{{0,1,2,3}}}}, to_apply=add\n"
        for n in range(4)
    )
    module = hlotool.parse(
        "HloModule m, replica_count=4\n"
        "add {\na = f32[] parameter(0)\nb = f32[] parameter(1)\nROOT c = f32[] add(a, b)\n}\n"
        f"ENTRY e {{\n{sums}ROOT t = (f32[128], f32[128], f32[128], f32[128]) tuple(s0, s1, s2, s3)\n}}"
    )
    result = hlotool.run_passes(module, [*before, f"{samples}/kit_passes.py:combine_all_reduces"], chip="v5e")
    assert result.passes[-1].seconds[1] < 0.5 * result.passes[-1].seconds[0]
    assert result.seconds[1] == pytest.approx(result.seconds[0])


@pytest.mark.parametrize("name", ["ffn_sequence_parallel", "ffn_tensor_parallel"])
def test_the_default_pipeline_is_as_good_as_either_decomposition(name, samples):
    module = hlotool.load(samples / f"dumps/{name}.partitioned.hlo.xz")
    options = {"chip": "v6e", "collectives": "sparsecore"}
    before, after = hlotool.run_passes(module, **options).seconds
    for alone in ("decompose-collectives", "over-decompose"):
        assert after <= hlotool.run_passes(module, alone, **options).seconds[1] < before


def test_the_default_pipeline_drops_a_pass_that_outgrows_hbm(monkeypatch):
    def hoard(self, module, context):
        b, root = hlotool.Builder(module.entry), module.entry.root
        vast = b.op("iota", shape=hlotool.Shape.parse("f32[131072,131072]"), iota_dimension=0)
        module.entry.root = b.element(b.op("opt-barrier", b.op("tuple", root, vast)), 0)

    monkeypatch.setattr("hlotool.passes.overdecompose.OverDecompose.run", hoard)
    monkeypatch.setattr("hlotool.tools.opt.trials.Trials.seconds", lambda *_, **__: 1.0)
    result = hlotool.run_passes(module_of(PROGRAM), chip="v6e")
    assert not result.module.find("iota")
    assert "no longer fit" in result.notes[0]


def test_a_compiled_dump_that_tells_no_vmem_limit_keeps_the_given_one():
    module = module_of(PROGRAM, header=", is_scheduled=true")
    planned = hlotool.run_passes(module, "fusion", chip="v6e", vmem_limit="96MiB")
    again = hlotool.estimate(hlotool.parse(str(planned.module)))
    assert again.machine.vmem_limit == 96 << 20
    assert again.step_seconds == planned.seconds_as_written[1]
