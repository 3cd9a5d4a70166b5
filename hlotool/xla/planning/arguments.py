"""What a lowered step's arguments show: how many tokens it takes, and the least memory that it needs."""

from __future__ import annotations

import math
import re
from typing import Any

import jax

from hlotool.xla.planning.outline import bits_of

# Narrower integers are quantized weights or pixels.
_TOKEN_TYPES = ("int16", "uint16", "int32", "uint32", "int64", "uint64")
_TOKEN_NAMES = re.compile(r"(tokens?|token_ids|input_ids|inputs)\W*$", re.IGNORECASE)


def tokens_of(computation: Any) -> tuple[int, str]:
    """The size of the integer input that looks most like the tokens, and its description. 0 if none does."""
    given = computation.compile_args["all_args_info"]
    names = list(given.debug_info.arg_names or ())
    if len(names) != len(given.in_avals):
        names = [""] * len(given.in_avals)
    integers = [
        (name or "", aval)
        for name, aval in zip(names, given.in_avals, strict=True)
        if aval.dtype.name in _TOKEN_TYPES and aval.shape and not _is_random_state(name or "", aval)
    ]
    shapes = [aval.shape for _, aval in integers]

    def likeness(pair: tuple[str, Any]) -> tuple[bool, bool, int]:
        """Targets, positions and masks have the tokens' shape."""
        name, aval = pair
        return bool(_TOKEN_NAMES.search(name)), aval.ndim > 1, shapes.count(aval.shape)

    if not integers:
        return 0, ""
    name, aval = max(integers, key=likeness)
    return aval.size, f"{name} {aval.dtype.name}[{','.join(map(str, aval.shape))}]".strip()


def _is_random_state(name: str, aval: Any) -> bool:
    """A raw key, or a layer's count of the keys that it has drawn."""
    return aval.dtype.name == "uint32" and (aval.shape[-1] == 2 or aval.ndim == 1 or "rng" in name)


def argument_bytes(computation: Any) -> int:
    """In one device's HBM, without padding. What XLA may shard as it likes is taken to be spread evenly."""
    facts, bits = computation.compile_args, 0
    for aval, sharding in zip(facts["global_in_avals"], facts["in_shardings"], strict=True):
        if not hasattr(aval, "dtype") or "host" in (getattr(sharding, "memory_kind", None) or ""):
            continue
        if isinstance(sharding, jax.sharding.Sharding):
            bits += math.prod(sharding.shard_shape(aval.shape)) * bits_of(aval.dtype)
        else:
            bits += aval.size * bits_of(aval.dtype) // facts["num_devices"]
    return bits // 8
