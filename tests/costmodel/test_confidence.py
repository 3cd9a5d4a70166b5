"""The range of an estimate, and the error of a difference."""

import pytest

import hlotool
from tests.fixtures.hlo_text import CONTRACT, matmul, scheduled


def products(*widths):
    lines = ["a = bf16[8192,8192] parameter(0)"]
    for n, width in enumerate(widths, 1):
        lines += [
            f"w{n} = bf16[8192,{width}] parameter({n})",
            f"p{n} = bf16[8192,{width}] dot(a, w{n}), {CONTRACT}",
        ]
    return scheduled(*lines)


def width(module, chip="v6e"):
    low, high = hlotool.estimate(module, chip=chip).step_seconds_range
    return high / low


def test_the_errors_of_distinct_ops_average_out_and_those_of_equal_ops_do_not():
    assert width(products(*[8192] * 8)) == pytest.approx(width(products(8192)))
    assert width(products(*range(8192, 12288, 512))) < width(products(8192))


def test_a_kind_of_work_widens_the_range_by_its_share():
    def beside_opaque(rows):
        return scheduled(
            "a = bf16[8192,8192] parameter(0)",
            f"b = f32[{rows},8192] parameter(1)",
            f"c = bf16[8192,8192] dot(a, a), {CONTRACT}",
            f'd = f32[{rows},8192] custom-call(b), custom_call_target="opaque"',
        )

    assert width(beside_opaque(8)) == pytest.approx(width(products(8192)), rel=0.01)
    assert width(beside_opaque(65536)) > 1.5 * width(beside_opaque(8))


def test_what_two_variants_share_cancels_in_their_difference():
    change = hlotool.diff(products(*[8192] * 9), products(*[8192] * 10), chip="v6e")
    low, high = change.before.step_seconds_range
    assert change.after.step_seconds < high
    assert change.delta_error_seconds < change.delta_seconds / 2
    assert change.delta_error_seconds < (high - low) / 10


def test_nothing_cancels_between_two_chips():
    old, new = (hlotool.estimate(matmul(8192, 8192, 8192), chip=chip) for chip in ("v6e", "7x"))
    assert hlotool.diff(old, new).delta_error_seconds > old.step_seconds - old.step_seconds_range[0]


def test_diff_says_when_only_a_run_can_tell(cli, tmp_path):
    def says_so(other):
        for name, module in (("a", products(8192)), ("b", products(other))):
            (tmp_path / name).write_text(str(module))
        return "only a run" in cli("diff", tmp_path / "a", tmp_path / "b", "--chip", "v6e").stdout

    assert (says_so(8448), says_so(32768)) == (True, False)
