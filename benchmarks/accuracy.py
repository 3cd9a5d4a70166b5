"""Fits the chips' constants to published measurements, and prints the tables of docs/accuracy.md."""

import argparse
import os
from pathlib import Path

import memory
from calibration import microbenchmarks, op_profile, steps, vector_code, vmem
from calibration.constants import Constants


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shared", type=Path, help="the folder that holds data/")
    parser.add_argument("--write", action="store_true", help="store the fitted constants in the chip files")
    arguments = parser.parse_args()
    shared = arguments.shared
    if not (shared / "data/microbenchmarks.csv").is_file():
        parser.error(f"{shared} has no data/microbenchmarks.csv")
    # This process must never look for a TPU, or ask a metadata server for one.
    os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1")

    # From single ops up to whole steps: each fit builds on the ones before it.
    constants, rows = Constants(), microbenchmarks.read_rows(shared)
    sections = {
        "The vector unit": lambda: vector_code.calibrate(constants),
        "A v5p step, op by op": lambda: op_profile.calibrate(shared, constants),
        "Matmuls": lambda: microbenchmarks.calibrate_matmuls(rows, constants),
        "Collectives (calibration, not validation)": lambda: microbenchmarks.calibrate_collectives(
            rows, constants
        ),
        "Steps": lambda: steps.calibrate(steps.read_steps(shared), constants),
        "Peak HBM": lambda: memory.table(list(memory.rows(shared))),
        "Scoped VMEM": lambda: vmem.compare(constants),
        "Constants that differ from the chip files": lambda: "\n".join(constants.changes()) or "None.",
    }
    for title, section in sections.items():
        print(f"## {title}\n\n{section()}\n", flush=True)
    if arguments.write:
        constants.write()


if __name__ == "__main__":
    main()
