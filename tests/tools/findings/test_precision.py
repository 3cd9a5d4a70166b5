import pytest

from tests.fixtures.findings import (
    DOT,
    estimate,
    matmul,
    of_kind,
)


def test_f32_at_the_highest_precision_gains_five_passes_of_six():
    result = estimate(matmul(4096, 4096, 4096, "f32", ", operand_precision={highest,highest}"))
    (finding,) = of_kind(result, "f32-matmul")
    assert "6 passes" in finding.title
    assert finding.gain_seconds == pytest.approx(result.step_seconds * 5 / 6, rel=0.05)


def test_f32_at_the_default_precision_gains_only_bytes():
    result = estimate(matmul(8, 8192, 8192, "f32"))
    (finding,) = of_kind(result, "f32-matmul")
    assert finding.gain_seconds == pytest.approx(result.step_seconds / 2, rel=0.05)


@pytest.mark.parametrize(
    ("chip", "dtype", "names"), [("7x", "f8e4m3fn", [("y",)]), ("7x", "bf16", []), ("v6e", "f8e4m3fn", [])]
)
def test_bf16_matters_only_in_an_fp8_run_on_a_chip_that_gains(chip, dtype, names):
    other = f"\n q = {dtype}[8192,8192] parameter(2)\n z = bf16[8192,8192] dot(q, q), {DOT}"
    found = of_kind(estimate(matmul(8192, 8192, 8192) + other, chip=chip), "bf16-matmul")
    assert [finding.instruction_names for finding in found] == names


def test_matmuls_inside_a_library_routine_are_not_the_users_to_cast():
    def found(primitive):
        extra = f', operand_precision={{highest,highest}}, metadata={{op_name="jit(f)/{primitive}"}}'
        return of_kind(estimate(matmul(2048, 2048, 2048, "f32", extra)), "f32-matmul")

    assert found("dot_general")
    assert not found("triangular_solve")
