"""An uncompiled `ragged-dot` against the device times in xla_op_times.csv.

python benchmarks/ragged.py DATA
"""

import csv
import json
import statistics
import sys
from collections import defaultdict
from pathlib import Path

import hlotool

DENSE = 20  # a row this much slower than its FLOPs need was multiplied with every group


def module_of(shapes):
    lhs, rhs = (json.loads(shapes[side].removeprefix("bf16")) for side in ("lhs", "rhs"))
    sizes = shapes["group_sizes"]
    groups = len(sizes) if isinstance(sizes, list) else sizes["num_groups"]
    ([left], [right]), _ = shapes["ragged_dot_dimension_numbers"]["dot_dimension_numbers"]
    mode = ["weight gradient", "forward", "input gradient"][right]
    result = [lhs[0], rhs[3 - right]] if left else [groups, lhs[1], rhs[1]]
    return mode, hlotool.parse(f"""HloModule m
    ENTRY e {{
      a = bf16{lhs} parameter(0)  b = bf16{rhs} parameter(1)  g = s32[{groups}] parameter(2)
      c = bf16{result} ragged-dot(a, b, g), lhs_contracting_dims={{{left}}}, rhs_contracting_dims={{{right}}},
        lhs_ragged_dims={{0}}{", rhs_group_dims={0}" if left else ""}
    }}""")


def main(data):
    ratios = defaultdict(list)
    for row in csv.DictReader((data / "xla_op_times.csv").read_text().splitlines()):
        if row["kernel"] == "tokamax ragged_dot":
            mode, module = module_of(json.loads(row["shapes"]))
            estimate, measured = hlotool.estimate(module, chip=row["chip"]), float(row["measured_seconds"])
            is_dense = measured > max(DENSE * estimate.matmul_flops / estimate.machine.peak_flops, 0.1)
            ratios[row["chip"], "dense" if is_dense else mode].append(estimate.step_seconds / measured)
    print("| chip | mode | rows | median error | estimate over measured |\n|---|---|---|---|---|")
    for (chip, mode), each in sorted(ratios.items()):
        error = statistics.median(abs(ratio - 1) for ratio in each)
        print(f"| {chip} | {mode} | {len(each)} | {error:.0%} | {min(each):.2g} to {max(each):.2g} |")


if __name__ == "__main__":
    main(Path(sys.argv[1]) / "data")
