"""Peak HBM of real training steps, beside the TPU compiler's figure.

python benchmarks/memory.py DATA
"""

from __future__ import annotations

import argparse
import json
import lzma
import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from hlotool.costmodel.memory import peak_memory
from hlotool.hlo import Module, parse

GIB = 2**30


@dataclass(frozen=True)
class Row:
    case: str
    ours: int
    compiler: int
    seconds: float

    @property
    def error(self) -> float:
        return self.ours / self.compiler - 1


def compare(folder: Path, module: Module | None = None) -> Row:
    """One step. Pass `module` if it has been parsed already."""
    module = module or parse(lzma.decompress((folder / "module.hlo.xz").read_bytes()).decode())
    started = time.process_time()
    ours = peak_memory(module).peak_bytes
    seconds = time.process_time() - started
    return Row(
        folder.name, ours, json.loads((folder / "case.json").read_text())["compiler_hbm_bytes"], seconds
    )


def rows(shared: Path) -> Iterator[Row]:
    return (compare(case.parent) for case in sorted(shared.glob("data/steps/*/case.json")))


def table(results: list[Row]) -> str:
    lines = ["| step | hlotool, GiB | compiler, GiB | error | CPU seconds |", "|---|---|---|---|---|"]
    lines += [
        f"| {row.case} | {row.ours / GIB:.2f} | {row.compiler / GIB:.2f} "
        f"| {row.error:+.1%} | {row.seconds:.2f} |"
        for row in results
    ]
    errors = [abs(row.error) for row in results]
    return "\n".join([*lines, "", f"Median error {statistics.median(errors):.1%}, worst {max(errors):.1%}."])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shared", type=Path, help="the folder that holds data/steps")
    found = list(rows(parser.parse_args().shared))
    if not found:
        parser.error("that folder has no data/steps/*/case.json")
    print(table(found))
