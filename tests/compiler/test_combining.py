import pytest

import hlotool
from hlotool.hlo import verify
from tests.fixtures.texts import module_of

MIB = 1 << 20


def sums(*sizes, reducers=(), chained=(), flags=None):
    """The MiB of each transfer that all-reduces of these MiB become. A chained one reads the one before."""
    lines = []
    for n, size in enumerate(sizes):
        shape = f"f32[{size * 256},1024]"
        lines.append(f"x{n} = {shape} parameter({n})")
        lines.append(f"y{n} = {shape} multiply(x{n}, {f'r{n - 1}' if n in chained else f'x{n}'})")
        lines.append(
            f"r{n} = {shape} all-reduce(y{n}), channel_id={n + 1}, use_global_device_ids=true, "
            f"replica_groups={{{{0,1,2,3}}}}, to_apply={reducers[n] if reducers else 'sum'}"
        )
    shapes = ", ".join(f"f32[{size * 256},1024]" for size in sizes)
    lines.append(f"ROOT all = ({shapes}) tuple({', '.join(f'r{n}' for n in range(len(sizes)))})")
    result = hlotool.estimate(module_of("\n".join(lines), devices=4), chip="v5p", flags=flags)
    verify(result.module)
    transfers = [op.cost.transfer for op in result.ops if op.cost.transfer]
    return sorted(transfer.size_bytes / MIB for transfer in transfers if transfer.is_network)


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [((60, 60), [120]), ((60, 61, 1), [60, 62]), ((1, 121, 2), [3, 121])],
)
def test_a_set_holds_120_mib(sizes, expected):
    assert sums(*sizes) == expected


def test_a_set_closes_at_one_that_needs_a_member():
    assert sums(1, 2, 2, 4, chained=[2]) == [3, 6]


def test_only_equal_reducers_combine():
    assert sums(1, 2, 4, reducers=["sum", "largest", "sum"]) == [2, 5]


def test_two_kinds_that_need_each_other_make_no_cycle():
    assert sums(1, 1, 2, 2, reducers=["sum", "largest", "largest", "sum"], chained=[1, 3]) == [1, 2, 3]


def test_flags_set_the_limits():
    assert sums(1, 2, 4, flags="xla_jf_crs_combiner_threshold_count=2") == [3, 4]
    assert sums(1, 2, 4, flags="xla_jf_crs_combiner_threshold_in_bytes=0") == [1, 2, 4]
