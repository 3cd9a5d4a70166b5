"""Parsing and analysis speed beside XLA's C++ parser, and how both scale. See docs/benchmarks.md."""

import argparse
import cProfile
import gc
import json
import lzma
import os
import pstats
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from jaxlib import _hlo

import hlotool
from hlotool.hlo import shape

REPEATS = 5

# The child reports its own peak: the operating system's figure for it would include what it inherited.
ANALYZE = """
import sys
from hlotool.cli import main
main(sys.argv[1:], standalone_mode=False)
peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM"))
print(int(peak.split()[1]) * 1024, file=sys.stderr)
"""


def seconds(work):
    # Each run starts as a new process would, with no shape remembered.
    for cached in (shape.shape_from_text, shape._array, shape._dimensions, shape._layout):
        cached.cache_clear()
    gc.collect()
    start = time.perf_counter()
    _kept = work()  # so that freeing it isn't timed
    return time.perf_counter() - start


def side_by_side(ours, text):
    """The best times of `ours` and of XLA's parser, taken in turns so that both meet the same machine."""
    turns = [
        [seconds(work) for work in (ours, lambda: _hlo.hlo_module_from_text(text))] for _ in range(REPEATS)
    ]
    return map(min, zip(*turns, strict=True))


def parsing(steps):
    print("| step | MB | hlotool.parse, s | XLA, s | ratio |\n|---|---|---|---|---|")
    for path in sorted(steps.glob("*/module.hlo.xz")):
        text = lzma.decompress(path.read_bytes()).decode()
        ours, xla = side_by_side(lambda text=text: hlotool.parse(text), text)
        print(f"| {path.parent.name} | {len(text) / 1e6:.1f} | {ours:.3f} | {xla:.3f} | {ours / xla:.2f} |")


def analysis(steps):
    case = max(steps.glob("*/case.json"), key=lambda path: json.loads(path.read_text())["instructions"])
    text = lzma.decompress((case.parent / "module.hlo.xz").read_bytes()).decode()
    with tempfile.TemporaryDirectory() as folder:
        dump = Path(folder) / "module.hlo"
        dump.write_text(text)
        command = [
            sys.executable,
            "-c",
            ANALYZE,
            "analyze",
            dump,
            "--chip",
            json.loads(case.read_text())["chip"],
        ]
        runs = []
        ours, xla = side_by_side(
            lambda: runs.append(subprocess.run(command, capture_output=True, check=True)), text
        )
    peak = int(runs[-1].stderr.split()[-1])
    print(
        f"\n`hlotool analyze` on {case.parent.name}, from start to exit: {ours:.2f} s, "
        f"{ours / xla:.1f} times XLA's parse, with a peak of {peak / 1e6:.0f} MB.\n"
    )


def layers(count, trips=10, devices=8, scheduled=True):
    """A loop over a chain of `count` layers, each a matmul, an activation and an all-reduce."""
    state, array = "(s32[], bf16[512,512])", "bf16[512,512]"
    chain = "".join(
        f"  m{i} = {array} dot(v{i}, v0), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}\n"
        f"  t{i} = {array} tanh(m{i})\n"
        f"  v{i + 1} = {array} all-reduce(t{i}), channel_id={i + 1}, use_global_device_ids=true, "
        f"replica_groups=[1,{devices}]<=[{devices}], to_apply=add\n"
        for i in range(count)
    )
    counter = f"s = {state} parameter(0)\n  i = s32[] get-tuple-element(s), index=0"
    return f"""HloModule m, is_scheduled={str(scheduled).lower()}, num_partitions={devices}
add {{ x = bf16[] parameter(0) y = bf16[] parameter(1) ROOT s = bf16[] add(x, y) }}
cond {{ {counter} n = s32[] constant({trips}) ROOT c = pred[] compare(i, n), direction=LT }}
body {{
  {counter}
  v0 = {array} get-tuple-element(s), index=1
{chain}  one = s32[] constant(1)
  j = s32[] add(i, one)
  ROOT r = {state} tuple(j, v{count})
}}
ENTRY e {{ x = {array} parameter(0) z = s32[] constant(0) s = {state} tuple(z, x)
  ROOT w = {state} while(s), condition=cond, body=body }}
"""


def _analyze(text):
    return hlotool.estimate(hlotool.parse(text)).to_dict()


def _calls(text):
    profile = cProfile.Profile()
    profile.runcall(_analyze, text)
    return pstats.Stats(profile).total_calls


def _ratios(text, base):
    """Time, in turns of about equal length so that drift meets both; and function calls."""
    repeats = round(len(text) / len(base))

    def timed(each):
        return seconds(lambda: _analyze(each))

    turns = [timed(text) / statistics.mean(timed(base) for _ in range(repeats)) for _ in range(REPEATS)]
    return f"{statistics.median(turns):.1f}x | {_calls(text) / _calls(base):.1f}x"


def scaling():
    base = layers(2000)
    print("| parse and estimate, against 6,000 instructions, 10 trips and 8 devices | time | calls |")
    print("|---|---|---|")
    print(f"| 10 times the instructions | {_ratios(layers(20_000), base)} |")
    print(f"| 1,000,000 trips | {_ratios(layers(2000, trips=10**6), base)} |")
    print(f"| 8,192 devices | {_ratios(layers(2000, devices=8192), base)} |")
    raw = _ratios(*(layers(count, scheduled=False) for count in (5000, 500)))
    print(f"| 10 times the instructions (from 1,500), to be fused and scheduled | {raw} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shared", type=Path, help="the folder that holds data/steps")
    folder = parser.parse_args().shared / "data/steps"
    if not folder.is_dir():
        parser.error(f"{folder} is not a folder")
    print(f"Python {sys.version.split()[0]}, {os.cpu_count()} cores, best of {REPEATS}.\n")
    parsing(folder)
    analysis(folder)
    scaling()
