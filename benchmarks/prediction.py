"""The predicted compiler, from uncompiled dumps and their flags alone, against real runs and real compiles.

Recipes are held against their published step times and their twins' peak HBM. Samples are held against
the estimate of their compiled twins. Without DATA, only the samples run.
"""

import argparse
import hashlib
import json
import re
import statistics
import time
from collections import Counter
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import hlotool
import hlotool.xla.partition

SAMPLES = Path(__file__).parent.parent / "samples"
GIB = 2**30


@dataclass(frozen=True)
class Case:
    name: str
    dump: Path
    twin: Path | None
    flags: tuple[str, ...] = ()
    grade: str = "sample"
    seconds: float | None = None
    peak_bytes: int | None = None


def samples():
    for name in json.loads((SAMPLES / "manifest.json").read_text())["samples"]:
        dump, twin = (SAMPLES / f"dumps/{name}.{stage}.hlo.xz" for stage in ("partitioned", "compiled"))
        yield Case(f"sample.{name}", dump, twin)


def recipes(shared):
    for case in json.loads((shared / "data/recipes/cases.json").read_text()):
        twin = shared / "data/steps" / case["twin"] if case.get("twin") else None
        yield Case(
            case["name"],
            shared / f"data/recipes/{case['name']}.hlo.xz",
            twin and twin / "module.hlo.xz",
            tuple(case["xla_flags"]),
            case["grade"],
            case.get("measured_step_seconds"),
            twin and json.loads((twin / "case.json").read_text())["compiler_hbm_bytes"],
        )


def cache_partitions(folder):
    """XLA's partitioner takes much of the time, and depends only on its input and on how it is called."""
    partition = hlotool.xla.partition.partition
    toolchain = version("jaxlib"), Path(hlotool.xla.partition.__file__).read_text()
    folder.mkdir(parents=True, exist_ok=True)

    def cached(*args, **keywords):
        path = folder / hashlib.sha256(repr((toolchain, args, keywords)).encode()).hexdigest()
        if not path.exists():
            unfinished = path.with_suffix(f".{time.time_ns()}")
            unfinished.write_text(partition(*args, **keywords))
            unfinished.replace(path)
        return path.read_text()

    hlotool.xla.partition.partition = cached


def describe(label, estimate):
    """Where the time goes, and the transfers by kind, size of group and driver."""
    print(f"  {label}:", ", ".join(f"{name} {seconds:.3g}" for name, seconds in estimate.breakdown.items()))
    rows = {}
    for op in estimate.ops:
        if (transfer := op.cost.transfer) and transfer.is_network:
            key = f"{transfer.kind} of {transfer.group_size} by {transfer.driver} on {transfer.resource}"
            row = rows.setdefault(key, Counter())
            row.update(ops=1, runs=op.runs, size=op.runs * transfer.size_bytes)
            row.update(busy=op.runs * transfer.seconds, exposed=op.exposed_seconds)
    for key, row in sorted(rows.items()):
        print(
            f"    {key:<52}{row['ops']:>4} ops{row['runs']:>6} runs{row['size'] / GIB:>9.2f} GiB"
            f"{row['busy']:>10.3g} s, exposed {row['exposed']:.3g}"
        )


def measure(case, errors, *, explain):
    """Prints its row, and adds to `errors`. Returns whether it is said to fit."""
    started = time.process_time()
    ours = hlotool.estimate(hlotool.load(case.dump), flags=case.flags)
    peak, cpu = ours.peak_hbm_bytes, time.process_time() - started
    is_sample, twin = case.grade == "sample", None
    if case.twin and (is_sample or explain):
        machine = ours.machine
        options = {"chip": machine.chip, "topology": machine.topology, "slices": machine.slices}
        twin = hlotool.estimate(hlotool.load(case.twin), flags=case.flags, **options)
    seconds, peak_bytes = (
        (twin.step_seconds, twin.peak_hbm_bytes) if is_sample else (case.seconds, case.peak_bytes)
    )

    def beside(what, predicted, real, unit):
        if not real:
            return f"{predicted / unit:>10.4g}{'':>18}"
        if case.grade != "C":
            errors.setdefault(f"{'samples' if is_sample else 'recipes'}, {what}", {})[case.name] = (
                predicted / real - 1
            )
        return f"{predicted / unit:>10.4g}{real / unit:>10.4g}{predicted / real - 1:>+8.1%}"

    low, high = ours.step_seconds_range
    remarks = [] if ours.fits_hbm else ["said not to fit"]
    remarks += ["outside the range"] if seconds and not low <= seconds <= high else []
    least, most = ours.peak_hbm_bytes_range
    remarks += ["HBM outside its range"] if peak_bytes and not least <= peak_bytes <= most else []
    print(
        f"{case.name:<36}{case.grade[0]:>2}{beside('time', ours.step_seconds, seconds, 1)}"
        f"{beside('peak HBM', peak, peak_bytes, GIB)}{cpu:>7.1f}  {', '.join(remarks)}",
        flush=True,
    )
    if explain:
        describe("predicted", ours)
        if twin:
            describe(f"twin, {twin.step_seconds:.4g} s", twin)
    return ours.fits_hbm or is_sample


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shared", nargs="?", type=Path, metavar="DATA", help="the folder that holds data/")
    parser.add_argument("--only", default="", metavar="REGEX", help="the cases whose names match")
    parser.add_argument("--cache", type=Path, metavar="DIR", help="keep partitioned modules here")
    parser.add_argument("--explain", action="store_true", help="list time and transfers, also of the twin")
    arguments = parser.parse_args()
    if arguments.shared and not (arguments.shared / "data/recipes/cases.json").is_file():
        parser.error(f"{arguments.shared} has no data/recipes/cases.json")
    cases = [*samples(), *(recipes(arguments.shared) if arguments.shared else ())]
    cases = [case for case in cases if re.search(arguments.only, case.name)]
    if not cases:
        parser.error("no case matches")
    if arguments.cache:
        cache_partitions(arguments.cache)

    print(f"{'':<38}{'seconds':>10}{'real':>10}{'error':>8}{'GiB':>10}{'real':>10}{'error':>8}{'CPU s':>7}")
    errors = {}
    too_large = [case.name for case in cases if not measure(case, errors, explain=arguments.explain)]
    print()
    for title, found in errors.items():
        worst = max(found, key=lambda name: abs(found[name]))
        median = statistics.median(map(abs, found.values()))
        print(f"{title}: {len(found)} cases, median error {median:.1%}, worst {found[worst]:+.1%} ({worst})")
    print(f"Runs that ran but are said not to fit: {', '.join(too_large) or 'none'}")


if __name__ == "__main__":
    main()
