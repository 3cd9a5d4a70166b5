"""The rows of kernel_times.csv, and a folder that keeps their lowered programs."""

import csv
import hashlib
import json
import lzma
import math
from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np

import hlotool

# What a row states that changes nothing in its program.
NO_MATTER = ("precision", "preferred_element_type", "zero_initialize")


@dataclass(frozen=True, eq=False)
class Row:
    chip: str
    kernel: str
    shapes: dict | str
    blocks: dict
    seconds: float
    notes: str

    @property
    def family(self):
        return self.kernel.replace("pallas_mosaic_tpu_", "")

    @property
    def is_winner(self):
        """Of tokamax's autotuner, which keeps no other blocks."""
        return isinstance(self.shapes, dict)

    @property
    def is_input_gradient(self):
        numbers = self.is_winner and self.shapes.get("ragged_dot_dimension_numbers")
        return bool(numbers) and numbers["dot_dimension_numbers"][0][1] == [2]

    @property
    def group_sizes(self):
        """Sources that give only the total drew each row's group at random, tokamax with this seed."""
        if isinstance(self.shapes, dict):
            sizes = self.shapes.get("group_sizes")
            if not isinstance(sizes, dict):
                return sizes
            groups, rows = sizes["num_groups"], sizes["total_size"]
        elif "groups" in self.shapes:
            rows, groups = (int(part.partition(",")[0]) for part in self.shapes.split("[")[1:3])
            if "equal" in self.shapes:
                return [rows // groups] * groups
        else:
            return None
        return np.bincount(np.random.default_rng(0).choice(groups, rows), minlength=groups).tolist()

    @property
    def arrays(self):
        """The shapes alone: the same for all rows of one problem, whatever their chip, blocks or data."""
        if isinstance(self.shapes, str):
            return self.shapes.rpartition("]")[0]
        return " ".join(
            value for _, value in sorted(self.shapes.items()) if isinstance(value, str) and "[" in value
        )

    @property
    def key(self):
        shapes = self.shapes
        if isinstance(shapes, dict):
            shapes = {name: value for name, value in shapes.items() if name not in NO_MATTER}
            if "group_sizes" in shapes:
                shapes |= {"group_sizes": len(self.group_sizes), "return_residuals": None}
        text = json.dumps([self.chip, self.kernel, shapes, self.blocks], sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()[:16]


def read_rows(data):
    """Without those that don't state their blocks."""
    by_source = defaultdict(list)
    for line in csv.DictReader((data / "kernel_times.csv").read_text().splitlines()):
        shapes = json.loads(line["shapes"]) if line["shapes"].startswith("{") else line["shapes"]
        if blocks := json.loads(line["block_sizes"]):
            row = Row(
                line["chip"], line["kernel"], shapes, blocks, float(line["measured_seconds"]), line["notes"]
            )
            by_source[row.chip, line["source"], row.is_input_gradient].append(row)
    # In an input gradient, some commits of tokamax mean by tile_k what others mean by tile_n.
    # A source is read in the way in which its tiles fit their arrays better. Times play no part in that.
    return [
        row
        for (*_, ambiguous), rows in by_source.items()
        for row in (min(rows, list(map(_swapped, rows)), key=_padding) if ambiguous else rows)
    ]


def _swapped(row):
    return replace(row, blocks=row.blocks | {"tile_k": row.blocks["tile_n"], "tile_n": row.blocks["tile_k"]})


def _padding(rows):
    sides = [
        (size, row.blocks[name])
        for row in rows
        for size, name in zip(json.loads(row.shapes["rhs"][4:])[1:], ("tile_k", "tile_n"), strict=True)
    ]
    return sum(math.log(math.ceil(size / tile) * tile / size) for size, tile in sides)


def lowered_file(row, cache):
    path = cache / f"{row.key}.hlo.xz"
    if not path.exists():
        from kernels.programs import lowered

        cache.mkdir(parents=True, exist_ok=True)
        path.write_bytes(lzma.compress(lowered(row).encode(), preset=0))
    return path


def module_of(row, cache):
    return hlotool.load(lowered_file(row, cache))
