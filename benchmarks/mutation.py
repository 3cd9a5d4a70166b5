"""Plants errors in the samples, and counts those that verification calls equal. Then tries right rewrites.

    python benchmarks/mutation.py [--seed N] [--mutants N] [--only REGEX]

Exits 1 if an error is called equal, or a right rewrite different. Progress goes to standard error.
"""

import argparse
import functools
import os
import random
import re
import sys
import time
from collections import Counter, defaultdict
from pathlib import Path

os.environ |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}

from mutants import KINDS
from symbolic import results_of

import hlotool
from hlotool.hlo import Builder, parse, verify
from hlotool.hlo.attributes import constant_values
from hlotool.passes.registry import PASSES
from hlotool.tools.verify import compare, runnable
from hlotool.xla.execute import Executable

DUMPS = Path(__file__).parent.parent / "samples/dumps"
STATUSES = ("different", "not verified", "equal")

# Token counts and their checksum: the samples have no integers that are data.
COUNTS = """HloModule counts, num_partitions=4
add { a = s32[] parameter(0)  b = s32[] parameter(1)  ROOT s = s32[] add(a, b) }
ENTRY main {
  seen = s32[32] parameter(0)
  change = s32[32] parameter(1)
  step = s32[] parameter(2)
  size = s32[32] abs(change)
  capped = s32[32] minimum(size, s32[32] broadcast(s32[] constant(100000)), dimensions={})
  all = s32[32] all-reduce(capped), channel_id=1, replica_groups={{0,1,2,3}}, use_global_device_ids=true, to_apply=add
  is_warm = pred[] compare(step, s32[] constant(2000)), direction=GE
  kept = s32[32] select(pred[32] broadcast(is_warm), dimensions={}, s32[32] add(seen, all), seen)
  next = s32[32] collective-permute(kept), channel_id=2, source_target_pairs={{0,1},{1,2},{2,3},{3,0}}
  growth = s32[16] subtract(s32[16] slice(next), slice={[1:17]}, s32[16] slice(seen), slice={[8:24]})
  mixed = s32[32] multiply(kept, s32[32] broadcast(s32[] constant(31)), dimensions={})
  checksum = s32[] reduce(mixed, s32[] constant(0)), dimensions={0}, to_apply=add
  ROOT out = (s32[32], s32[16], s32[]) tuple(kept, growth, checksum)
}"""  # noqa: E501


def programs():
    """Each small sample that a CPU can run, in f32 as it is and most in bf16 too."""
    yield "counts", parse(COUNTS)
    for path in sorted(DUMPS.glob("*.small.hlo")):
        name, text = path.name.split(".")[0], path.read_text()
        if "tpu_custom_call" not in text:
            yield name, parse(text)
            if "transformer" not in name:  # they take longest to compile
                yield f"{name}.bf16", parse(text.replace("f32[", "bf16["))


def with_reciprocals(module):
    """A right rewrite that rounds new constants: x / c becomes x * (1 / c)."""
    module = module.copy()
    for divide in module.find("divide"):
        divisor = divide.operands[1]
        values = constant_values(divisor.operands[0] if divisor.opcode == "broadcast" else divisor)
        if values and len(values) == 1 and divide.shape.dtype in ("f32", "bf16"):
            b = Builder(divide.computation)
            product = b.op("multiply", divide.operands[0], b.full(divide.shape, 1 / values[0]))
            divide.computation.replace(divide, product)
    return module


def mutant_of(module, kind, chance):
    """A valid module with one error, and the instruction that has it. None if there is no place for one."""
    places = [(c.name, i.name) for c in module.callees_first((module.entry,)) for i in c]
    chance.shuffle(places)
    mutant = module.copy()
    for computation, name in places:
        if what := KINDS[kind](mutant.computation(computation)[name], chance):
            verify(mutant)
            return mutant, module.computation(computation)[name], what
    return None


def plant_errors(modules, count, seed):
    chance, tally, planted = random.Random(seed), defaultdict(Counter), set()
    # Compiling takes the time, so a program gets fewer mutants the longer it is.
    weights = [1 / (40 + len(list(module.instructions()))) for module in modules.values()]
    jobs = []
    for _ in range(20 * count):
        (name,), kind = chance.choices(list(modules), weights), chance.choice(list(KINDS))
        found = mutant_of(modules[name], kind, chance) if len(jobs) < count else None
        if found and (key := (name, found[1].name, found[2])) not in planted:
            planted.add(key)
            jobs.append((name, kind, *found))
    for name, kind, mutant, place, what in sorted(jobs, key=lambda job: job[0]):
        proof = results_of(modules[name]) == results_of(mutant)
        verdict = compare.compare(modules[name], mutant, seed)
        tally["proved the same" if proof else kind][verdict.status] += 1
        print(f"{name}: {kind}: {place.name}: {what}: {verdict.status}", file=sys.stderr)
        if verdict.status != ("equal" if proof else "different"):
            print(
                f"{name}: {kind}: {place.name}: {what}: {'the same' if proof else 'an error'}: {verdict}",
                flush=True,
            )
    return tally


def try_right_rewrites(modules, seed):
    tally = defaultdict(Counter)
    for name, module in modules.items():
        rewrites = {"reciprocals": with_reciprocals(module)}
        for passes in [*PASSES, None]:
            rewrites[passes or "default"] = hlotool.optimize(module, passes, force=True, chip="v5p")
        seen = {operations(module)}
        for passes, rewritten in rewrites.items():
            if operations(rewritten) not in seen:
                seen.add(operations(rewritten))
                verdict = compare.compare(module, rewritten, seed)
                tally[passes][verdict.status] += 1
                print(f"{name}: {passes}: {verdict.status}", file=sys.stderr)
                if not verdict:
                    print(f"{name}: {passes}: {verdict}", flush=True)
    return tally


def operations(module):
    """Tells a rewrite from one that only changed layouts or the order."""
    return frozenset(Counter(i.opcode for i in module.instructions()).items())


def compile_once():
    """Every mutant of a program is compared with the same original."""
    compiled = functools.lru_cache(maxsize=16)(lambda text: Executable(parse(text)))
    compare.Executable = runnable.Executable = lambda module: compiled(str(module))


def show(title, tally):
    print(f"\n| {title} | {' | '.join(STATUSES)} |\n|---|---|---|---|")
    for row, counts in [*sorted(tally.items()), ("all", sum(tally.values(), Counter()))]:
        print(f"| {row} | {' | '.join(str(counts[status]) for status in STATUSES)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--mutants", type=int, default=300)
    parser.add_argument("--only", default="", help="the programs whose names match")
    parser.add_argument("--no-rewrites", action="store_true")
    options = parser.parse_args()
    compile_once()
    modules = {name: module for name, module in programs() if re.search(options.only, name)}
    tally = plant_errors(modules, options.mutants, options.seed)
    same = {row: tally.pop(row) for row in list(tally) if row not in KINDS}
    show("Planted error", tally)
    show("Mutant that is no error", same)
    right = {} if options.no_rewrites else try_right_rewrites(modules, options.seed)
    show("Right rewrite", right)
    print(f"\n{time.process_time():.0f} s of CPU")
    missed = sum(counts["equal"] for counts in tally.values())
    accused = sum(counts["different"] for counts in [*right.values(), *same.values()])
    return int(missed + accused > 0)


if __name__ == "__main__":
    sys.exit(main())
