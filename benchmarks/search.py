"""The CPU time of `hlotool plan`, beside that of another checkout, and whether pruning keeps the winner.

python benchmarks/search.py OTHER_CHECKOUT example [-j N]    # the script in docs/planning.md
python benchmarks/search.py OTHER_CHECKOUT sample [-j N]     # 462 layouts: half an hour
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def search(checkout, arguments):
    """The CPU seconds of all its processes, and its report."""
    command = [sys.executable, "-P", "-m", "hlotool", "plan", *map(str, arguments), "--format", "json"]
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    report = subprocess.run(command, env=environment, capture_output=True, check=True).stdout
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before, json.loads(report)


def main(other, case, *more):
    with tempfile.TemporaryDirectory() as folder:
        example = Path(folder, "example.py")
        example.write_text((ROOT / "docs/planning.md").read_text().split("```python\n")[1].split("```")[0])
        sample = [ROOT / "samples/planned_transformer.py", "--choice", "recompute=layer"]
        arguments = {"example": [example], "sample": sample}[case]
        arguments += ["--chip", "v5p", "--topology", "4x4x4", "--fresh", "--save", f"{folder}/saved", *more]
        for checkout, mode in (other, []), (ROOT, []), (ROOT, ["--quick"]), (ROOT, ["--exhaustive"]):
            seconds, report = search(checkout, arguments + mode)
            best = report["ranked"][0]
            mesh = {axis: size for axis, size in best["mesh"] if size > 1}
            print(checkout, *mode, f"{seconds:.1f} s, {len(report['ranked'])} ranked:", mesh, best["choices"])


if __name__ == "__main__":
    main(*sys.argv[1:])
