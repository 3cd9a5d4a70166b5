import pytest

import hlotool
from tests.fixtures.texts import MATMUL, module_of

LAYER, STACK = "bf16[4096,4096]", "bf16[16,4096,4096]"
STACK_BYTES = 16 * 4096 * 4096 * 2


def two_loops(out, back):
    """The first saves each layer's input in a stack, and the second reads them again."""
    state = f"(s32[], {LAYER}, {STACK})"

    def loop(name, work):
        return f"""{name}.more {{
            s = {state} parameter(0)
            i = s32[] get-tuple-element(s), index=0
            n = s32[] constant(16)
            ROOT go = pred[] compare(i, n), direction=LT
        }}
        {name} {{
            s = {state} parameter(0)
            i = s32[] get-tuple-element(s), index=0
            h = {LAYER} get-tuple-element(s), index=1
            stack = {STACK} get-tuple-element(s), index=2
            zero = s32[] constant(0)
            one = s32[] constant(1)
            j = s32[] add(i, one)
            {work}
        }}"""

    forward = f"""note = {LAYER} custom-call(h), custom_call_target="{out}"
        row = bf16[1,4096,4096] reshape(note)
        saved = {STACK} dynamic-update-slice(stack, row, i, zero, zero)
        g = {LAYER} dot(h, h), {MATMUL}
        ROOT next = {state} tuple(j, g, saved)"""
    backward = f"""row = bf16[1,4096,4096] dynamic-slice(stack, i, zero, zero), dynamic_slice_sizes={{1,4096,4096}}
        flat = {LAYER} reshape(row)
        note = {LAYER} custom-call(flat), custom_call_target="{back}"
        g = {LAYER} dot(h, note), {MATMUL}
        ROOT next = {state} tuple(j, g, stack)"""
    return module_of(
        f"""x = {LAYER} parameter(0)
        start = s32[] constant(0)
        nothing = bf16[] constant(0)
        empty = {STACK} broadcast(nothing), dimensions={{}}
        first = {state} tuple(start, x, empty)
        up = {state} while(first), condition=forward.more, body=forward
        y = {LAYER} get-tuple-element(up), index=1
        full = {STACK} get-tuple-element(up), index=2
        second = {state} tuple(start, y, full)
        down = {state} while(second), condition=backward.more, body=backward
        ROOT r = {LAYER} get-tuple-element(down), index=1""",
        loop("forward", forward) + loop("backward", backward),
    )


def test_an_offloaded_stack_leaves_hbm_and_its_transfers_overlap():
    kept = hlotool.estimate(two_loops("Sharding", "Sharding"), chip="v5e")
    offloaded = hlotool.estimate(two_loops("MoveToHost", "MoveToDevice"), chip="v5e")
    assert kept.peak_hbm_bytes > STACK_BYTES > 2 * offloaded.peak_hbm_bytes
    busy = {"pcie": 0.0, "mxu": 0.0}
    for op in offloaded.to_dict()["ops"]:
        busy[op["resource"]] = busy.get(op["resource"], 0) + op["seconds"] * op["runs"]
    assert min(busy["pcie"], busy["mxu"]) > 0
    assert offloaded.step_seconds == pytest.approx(max(busy["pcie"], busy["mxu"]), 0.1)
    assert any("on the host" in note for note in offloaded.assumptions)


def host_seconds(result):
    return sum(op.runs * op.seconds for op in result.ops if op.resource == "pcie")


@pytest.mark.parametrize(
    ("back", "out"),
    [
        ('"MoveToDevice"', '"MoveToHost"'),
        (
            '"annotate_device_placement", frontend_attributes={_xla_buffer_placement="device"}',
            '"annotate_device_placement", frontend_attributes={_xla_buffer_placement="pinned_host"}',
        ),
    ],
)
def test_an_optimizers_state_comes_from_the_host_and_goes_back(back, out):
    on_host = LAYER + "{1,0:S(5)}"
    module = module_of(
        f"""state = {LAYER} parameter(0)
        here = {LAYER} custom-call(state), custom_call_target={back}
        new = {LAYER} tanh(here)
        ROOT there = {LAYER} custom-call(new), custom_call_target={out}""",
        header=f", entry_computation_layout={{({on_host})->{on_host}}}",
    )
    result = hlotool.estimate(module, chip="v5e")
    size = STACK_BYTES // 16
    assert host_seconds(result) == pytest.approx(2 * size / (0.9 * 16e9), 0.01)
    assert result.peak_hbm_bytes <= 2 * size


def test_an_array_that_cannot_be_followed_is_said():
    module = module_of(f"""x = {LAYER} parameter(0)
        there = {LAYER} custom-call(x), custom_call_target="MoveToHost"
        ROOT r = {LAYER} tanh(there)""")
    result = hlotool.estimate(module, chip="v5e")
    assert host_seconds(result) == 0
    assert any("couldn't be followed" in note for note in result.assumptions)
