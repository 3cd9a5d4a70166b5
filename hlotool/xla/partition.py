"""Unpartitioned HLO text to one device's program, through XLA's partitioner. Imports no JAX."""

from __future__ import annotations

import re

from hlotool.xla.stages import PartitionerWatch

_HOW_TO_DUMP = (
    "If a newer JAX wrote it, upgrade jax and jaxlib. "
    "Or dump it partitioned: `hlotool dump SCRIPT.py --stage partitioned`, or run the job with "
    "XLA_FLAGS='--xla_dump_to=DIR --xla_dump_hlo_pass_re=spmd.*' and give hlotool the file that is named "
    "*after_*spmd-partitioning*. The compiled module, jit(f).lower(...).compile().as_text(), works too."
)

# XLA reads `{...}` as garbage, and would fold it into other constants. An opaque call holds its place.
_ELIDED = re.compile(r"\bconstant\(\{\.\.\.\}\)")
_PLACEHOLDER = 'custom-call(), custom_call_target="hlotool.elided.{}"'
_PLACEHOLDER_AFTERWARDS = re.compile(r'custom-call\(\), custom_call_target="hlotool\.elided\.\d+"')

# Beside Shardy's own notes, JAX leaves old-style ones on results. Seeing one, XLA switches Shardy off.
_RESULT_SHARDING = re.compile(
    r"( (?:reshape|tuple|get-tuple-element)\(.*?), sharding=\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*\}"
)
_OLD_STYLE_CONSTRAINT = re.compile(r'(custom_call_target="Sharding"), sharding=\{replicated\}')
# The third way to write shardings, after GSPMD's device lists and Shardy's notes. XLA must be told of it.
_NAMED_AXES = re.compile(r"sharding=\{+(?:maximal_)?mesh\[")


def partition(text: str, devices: int, *, timeout: float | None = 600) -> str:
    """Return the program that each of `devices` devices runs, by the CPU compiler's partitioner."""
    numbers = iter(range(len(text)))  # unequal constants must not look equal
    text = _ELIDED.sub(lambda _: _PLACEHOLDER.format(next(numbers)), text)
    shardy = "xla.sdy." in text
    named_axes = _NAMED_AXES.search(text) is not None
    if shardy and "xla.sdy.FuncResultSharding" in text:
        text = _RESULT_SHARDING.sub(r"\1", text)
    if shardy:  # a partly manual shard_map has these as well
        text = _OLD_STYLE_CONSTRAINT.sub(r"\1", text)
    with PartitionerWatch(devices) as watch:
        text = watch.run(
            "partition_text",
            text,
            devices,
            shardy or named_axes,
            watch.options | {"xla_enable_hlo_sharding_v3": named_axes},
            doing=f"partitioning the module for {devices} devices",
            timeout=timeout,
            hint=_HOW_TO_DUMP,
        )
    return _PLACEHOLDER_AFTERWARDS.sub("constant({...})", text)
