"""Which of a step's inputs holds its tokens."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass

# Narrower integers are quantized weights or pixels.
_TOKEN_TYPES = ("int16", "uint16", "int32", "uint32", "int64", "uint64")
_TOKEN_NAMES = re.compile(r"(tokens?|token_ids|input_ids|inputs)\W*$", re.IGNORECASE)


@dataclass(frozen=True)
class Input:
    """As JAX sees it: whole, and with NumPy's name for its type."""

    name: str
    dtype: str
    dims: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.name} {self.dtype}[{','.join(map(str, self.dims))}]".strip()

    @property
    def size(self) -> int:
        return math.prod(self.dims)

    @property
    def signs_of_tokens(self) -> tuple[bool, bool]:
        """With neither, it is rather a batch of labels, or of lengths."""
        return bool(_TOKEN_NAMES.search(self.name)), len(self.dims) > 1

    @property
    def is_random_state(self) -> bool:
        """A raw key, or a layer's count of the keys that it has drawn."""
        return self.dtype == "uint32" and (self.dims[-1] == 2 or len(self.dims) == 1 or "rng" in self.name)


def likeliest_tokens(inputs: Iterable[Input]) -> Input | None:
    integers = [x for x in inputs if x.dtype in _TOKEN_TYPES and x.dims and not x.is_random_state]
    shapes = [x.dims for x in integers]  # targets, positions and masks have the tokens' shape
    return max(integers, key=lambda x: (x.signs_of_tokens, shapes.count(x.dims)), default=None)
