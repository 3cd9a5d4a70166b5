"""A lowered JAX program as plain data, which can go to a child process to be compiled. Imports no JAX."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from hlotool.machine.flag_text import flags_in_environment


@dataclass(frozen=True)
class Program:
    name: str
    stablehlo: bytes
    devices: int
    shardy: bool
    mesh: tuple[int, ...] = ()
    # Each partition's index in the target's `jax.devices()`. None lays `mesh` out as `jax.make_mesh` would.
    device_order: tuple[int, ...] | None = None
    tupled_arguments: bool = False
    # For each argument and result, whether XLA may choose its sharding.
    free_inputs: tuple[bool, ...] = (False,)
    free_outputs: tuple[bool, ...] = (False,)
    compiler_options: dict[str, Any] = field(default_factory=dict)
    libtpu_flags: str | None = None  # LIBTPU_INIT_ARGS, as the program's script left it
    # What the small integer arguments held, row by row, by their numbers.
    values: dict[int, tuple[int, ...]] = field(default_factory=dict)

    def tpu_flags(self) -> dict[str, Any]:
        """The flags that the program brings with it, by either route."""
        return flags_in_environment(self.libtpu_flags) | self.compiler_options
