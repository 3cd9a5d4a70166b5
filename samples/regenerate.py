"""Regenerates the dumps: `python samples/regenerate.py [SAMPLE...]`. Needs libtpu.

A sample's files are replaced only once all three of its dumps are made, so that they stay of one program.
"""

import json
import lzma
import os
import re
import sys
from pathlib import Path

import hlotool
from hlotool.xla.environment import require_libtpu

HERE = Path(__file__).resolve().parent
MANIFEST = json.loads((HERE / "manifest.json").read_text())
IN_THE_WHEEL = {"transformer_fsdp": HERE.parent / "hlotool/samples/transformer.hlo.xz"}


def regenerate(name):
    def dump(size, stage, machine):
        options = {"stage": stage, "chip": machine["chip"], "topology": machine["topology"]}
        return hlotool.dump_script(HERE / f"{name}.py", [size], **options).encode()

    full, dumps = MANIFEST["samples"][name], HERE / "dumps"
    compiled = lzma.compress(dump("full", "compiled", full))
    files = {
        dumps / f"{name}.compiled.hlo.xz": compiled,
        dumps / f"{name}.partitioned.hlo.xz": lzma.compress(dump("full", "partitioned", full)),
        dumps / f"{name}.small.hlo": dump("small", "partitioned", MANIFEST["small"]),
    }
    if name in IN_THE_WHEEL:
        files[IN_THE_WHEEL[name]] = compiled
    for path, data in files.items():
        draft = path.with_name(f"{path.name}.draft")  # a full disk or a Ctrl-C must not cut the old one short
        draft.write_bytes(data)
        draft.replace(path)


if __name__ == "__main__":
    # JAX cuts this from the file names in a dump, kernels included, so that they are the same everywhere.
    os.environ["JAX_HLO_SOURCE_FILE_CANONICALIZATION_REGEX"] = (
        f"^.*/site-packages/|^{re.escape(f'{HERE.parent}/')}"
    )
    if unknown := [name for name in sys.argv[1:] if name not in MANIFEST["samples"]]:
        sys.exit(f"There is no sample {unknown[0]!r}. There are: {', '.join(MANIFEST['samples'])}")
    try:
        require_libtpu("regenerating the dumps")
        for name in sys.argv[1:] or MANIFEST["samples"]:
            regenerate(name)
    except hlotool.HloError as error:
        sys.exit(f"error: {error}")
