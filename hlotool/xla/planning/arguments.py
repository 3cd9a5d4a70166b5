"""What a lowered step's arguments show: how many tokens it takes, and the least memory that it needs."""

from __future__ import annotations

import math
from typing import Any

import jax

from hlotool.hlo.tokens import Input, likeliest_tokens
from hlotool.xla.planning.outline import bits_of


def tokens_of(computation: Any) -> tuple[int, str]:
    """The size of the integer input that looks most like the tokens, and its description. 0 if none does."""
    given = computation.compile_args["all_args_info"]
    names = list(given.debug_info.arg_names or ())
    if len(names) != len(given.in_avals):
        names = [""] * len(given.in_avals)
    pairs = zip(names, given.in_avals, strict=True)
    found = likeliest_tokens(Input(name or "", aval.dtype.name, aval.shape) for name, aval in pairs)
    return (found.size, str(found)) if found else (0, "")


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
