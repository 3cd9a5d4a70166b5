"""Regenerates the dumps: `python samples/regenerate.py [SAMPLE...]`. Needs libtpu."""

import json
import lzma
import os
import re
import shutil
import sys
from pathlib import Path

import hlotool

HERE = Path(__file__).resolve().parent
MANIFEST = json.loads((HERE / "manifest.json").read_text())
IN_THE_WHEEL = ("transformer_fsdp", HERE.parent / "hlotool/samples/transformer.hlo.xz")


def regenerate(name):
    full = MANIFEST["samples"][name]
    for suffix, size, stage, machine in [
        ("small.hlo", "small", "partitioned", MANIFEST["small"]),
        ("partitioned.hlo.xz", "full", "partitioned", full),
        ("compiled.hlo.xz", "full", "compiled", full),
    ]:
        text = hlotool.dump_script(
            HERE / f"{name}.py", [size], stage=stage, chip=machine["chip"], topology=machine["topology"]
        )
        path = HERE / "dumps" / f"{name}.{suffix}"
        path.write_bytes(lzma.compress(text.encode()) if path.suffix == ".xz" else text.encode())
    if name == IN_THE_WHEEL[0]:
        shutil.copyfile(path, IN_THE_WHEEL[1])


if __name__ == "__main__":
    # JAX cuts this from the file names in a dump, kernels included, so that they are the same everywhere.
    os.environ["JAX_HLO_SOURCE_FILE_CANONICALIZATION_REGEX"] = (
        f"^.*/site-packages/|^{re.escape(f'{HERE.parent}/')}"
    )
    for name in sys.argv[1:] or MANIFEST["samples"]:
        regenerate(name)
