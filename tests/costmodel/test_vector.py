"""The vector unit. Expected cycles are bundles in the code that libtpu 0.0.42.1 emits."""

import json

import pytest

import hlotool
from tests.fixtures.hlo_text import scheduled

SHAPE = "[1024,1024]{1,0:T(8,128)}"
REGISTERS = 1024


def vector_cycles(module, chip):
    result = hlotool.estimate(module, chip=chip)
    seconds = sum(op.cost.vpu_seconds for op in result.ops)
    return seconds * result.machine.chip.clock_hz * result.machine.compute_cores


def four_times(*steps):
    """A fusion that takes x through `steps` four times over. Each reads the last result as `$`."""
    lines, last = [f"x = f32{SHAPE} parameter(0)", f"y = f32{SHAPE} parameter(1)"], "x"
    for number, step in enumerate(steps * 4):
        lines.append(f"t{number} = f32{SHAPE} {step.replace('$', last)}")
        last = f"t{number}"
    return scheduled(
        f"a = f32{SHAPE} parameter(0)",
        f"b = f32{SHAPE} parameter(1)",
        f"c = f32{SHAPE} fusion(a, b), kind=kLoop, calls=body",
        computations="\n".join(["body {", *lines, "}"]),
    )


@pytest.mark.parametrize(
    ("chip", "steps", "bundles_per_register"),
    [
        ("v5e", ["multiply($, y)", "add($, y)"], 2.13),
        ("7x", ["multiply($, y)", "add($, y)"], 2.22),
        ("v6e", ["exponential($)"], 4.03),
        ("v4", ["exponential($)"], 8.5),
        ("v5p", ["add($, y)", "divide(y, $)"], 15.16),
        ("v6e", ["add($, y)", "divide(y, $)"], 4.21),
        ("v5p", ["sqrt($)", "add($, y)"], 13.18),
        ("v6e", ["sqrt($)", "add($, y)"], 8.06),
        ("v5e", ["rsqrt($)", "add($, y)"], 10.21),
    ],
)
def test_a_loop_takes_the_cycles_of_the_compilers_code(chip, steps, bundles_per_register):
    cycles = vector_cycles(four_times(*steps), chip)
    assert cycles / REGISTERS == pytest.approx(bundles_per_register, rel=0.15)


def test_a_prologue_is_computed_for_each_tile_though_its_input_is_read_once():
    def with_tiles_across(count):
        window = {"input_window_bounds": ["128", "8"], "output_window_bounds": ["128", str(8 // count)]}
        body = f"""body {{
            x = f32{SHAPE} parameter(0)
            y = f32{SHAPE} parameter(1)
            t = f32{SHAPE} tanh(x)
            ROOT p = f32{SHAPE} convolution(t, y), dim_labels=bf_io->bf
        }}"""
        return scheduled(
            f"a = f32{SHAPE} parameter(0)",
            f"b = f32{SHAPE} parameter(1)",
            f"c = f32{SHAPE} fusion(a, b), kind=kOutput, calls=body, backend_config={json.dumps({'window_config': window})}",
            computations=body,
        )

    module = with_tiles_across(4)
    assert hlotool.estimate(module, chip="v5p").hbm_bytes == 3 * 4 * 1024 * 1024
    assert vector_cycles(module, "v5p") == pytest.approx(4 * REGISTERS, rel=0.05)
    assert vector_cycles(with_tiles_across(1), "v5p") == pytest.approx(REGISTERS, rel=0.05)


def test_a_rough_count_is_said_and_widens_the_range():
    rough, plain = (
        hlotool.estimate(
            scheduled("a = f32[2048,2048] parameter(0)", f"b = f32[2048,2048] {op}(a)"), chip="v5p"
        )
        for op in ("cholesky", "tanh")
    )
    assert any("cholesky is a rough count" in note for note in rough.assumptions)
    assert rough.step_seconds_range[1] > 2 * rough.step_seconds
    assert plain.step_seconds_range[1] < 1.6 * plain.step_seconds


def test_base_two_and_fused_forms_cost_as_their_plain_twins():
    def cycles(*steps):
        return vector_cycles(four_times(*steps), "v6e")

    assert cycles("fma($, y, y)") == cycles("multiply($, y)", "add($, y)")
    assert cycles("exp2($)") == cycles("log2($)") == cycles("exponential($)")


def test_new_elementwise_opcodes_fuse_into_one_pass():
    module = hlotool.parse("""HloModule m
    ENTRY e { x = f32[4096,4096] parameter(0) a = exp2(x) b = fma(a, x, x) ROOT c = log2(b) }""")
    estimate = hlotool.estimate(module)
    assert (estimate.hbm_bytes, estimate.unmodelled) == (2 * 4 * 4096**2, ())
