"""The child's side: loads the user's code once, then lowers its step for one mesh after another."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import inspect
import math
import numbers
import pickle
import traceback
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils

from hlotool.hlo.errors import HloError
from hlotool.xla.lowering import program_of
from hlotool.xla.planning.arguments import argument_bytes
from hlotool.xla.planning.outline import outline_of
from hlotool.xla.planning.reads import Reads, watch_reads
from hlotool.xla.planning.source import Label, Menu, Screen, Source, Traced, read_axes, read_choices
from hlotool.xla.program import Program
from hlotool.xla.script.capture import Script
from hlotool.xla.script.disguise import disguise_devices
from hlotool.xla.script.recorder import StopScript
from hlotool.xla.script.runner import prepare_stand_in, run_as_module
from hlotool.xla.target import Target

_CONTRACT = "`build(mesh, **choices)` returns the step, a tuple of its arguments, and the tokens in a step."
# How code says that a layout can't be. JAX raises the first for a dimension that doesn't divide.
REFUSALS = (ValueError, AssertionError, NotImplementedError)
_LONGEST_CAUSE = 300


def describe(source: Source, target: Target) -> Menu:
    user = _load(source, target)
    keywords = list(inspect.signature(user.build).parameters.values())[1:]
    named = [p for p in keywords if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
    return Menu(
        read_axes(user.names.get("AXES", [])),
        {name: tuple(values) for name, values in user.choices.items()},
        None if any(p.kind == p.VAR_KEYWORD for p in keywords) else tuple(p.name for p in named),
        tuple(p.name for p in named if p.default is p.empty),
    )


def trace(
    source: Source,
    target: Target,
    mesh: Mapping[str, int],
    slice_mesh: tuple[int, ...],
    labels: Mapping[str, Label],
    screen: Screen | None,
) -> Traced:
    user, devices = _load(source, target), _arranged(target, slice_mesh)
    user.guard.notes.clear()
    whole = jax.sharding.Mesh(
        devices.reshape(tuple(mesh.values())), tuple(mesh), (jax.sharding.AxisType.Auto,) * len(mesh)
    )
    try:
        with _traced(user, whole, labels) as (step, tokens):
            least = screen.least_seconds(outline_of(step.jaxpr, target.devices)) if screen else 0
            if screen and screen.is_beaten(tokens, least):
                return Traced(dict(user.reads), tokens=tokens, least_seconds=least)
            computation = step.lower()._lowering
    except HloError:
        raise
    except REFUSALS as error:
        return Traced(dict(user.reads), refusal=one_line(error) or _located(error, user.file))
    except (Exception, SystemExit, StopScript) as error:
        raise HloError(_located(error, user.file)) from None
    finally:
        user.recorder.forget()
    program = program_of(computation, keep_device_order=True)
    if program.devices != target.devices:
        raise HloError(
            f"the step uses {program.devices} of the {target.devices} devices: "
            "give its arguments shardings over the mesh"
        )
    return traced_step(computation, program, user.reads, user.guard.notes, tokens, least_seconds=least)


def traced_step(
    computation: Any, program: Program, reads: Reads, notes: Sequence[str], tokens: float, **facts: Any
) -> Traced:
    settings = dataclasses.replace(program, stablehlo=b"")
    text = computation.stablehlo().operation.get_asm(enable_debug_info=False)
    digest = hashlib.sha256(f"{settings}{text}".encode()).hexdigest()
    size = argument_bytes(computation)
    return Traced(dict(reads), None, program, digest, tokens, tuple(notes), argument_bytes=size, **facts)


class _UsersCode:
    """The user's code, loaded on stand-ins for the target's devices."""

    def __init__(self, source: Source, target: Target) -> None:
        self.recorder, self.guard = prepare_stand_in()
        disguise_devices(target)
        self.reads = watch_reads()
        try:
            self.names = _run(source) if source.script else {"build": pickle.loads(source.text)}
        finally:
            self.recorder.forget()
        self.build: Any = self.names.get("build")
        if not callable(self.build):
            raise HloError("the script has no function called `build`", source=source.script, hint=_CONTRACT)
        self.file = source.script or getattr(getattr(self.build, "__code__", None), "co_filename", None)
        self.choices = read_choices(self.names.get("CHOICES", {}))
        for name, values in (pickle.loads(source.objects) if source.objects else {}).items():
            self.choices[name] = self.choices.get(name, {}) | values


_load = functools.cache(_UsersCode)


def _run(source: Source) -> dict[str, Any]:
    """As an import would, so that `if __name__ == "__main__"` keeps the training loop from starting."""
    try:
        return run_as_module("__plan__", Script(source.script or "", source.text), source.args)
    except (Exception, SystemExit, StopScript) as error:
        raise HloError(
            f"the script failed to load: {_located(error, source.script)}",
            source=source.script,
            hint='Its own arguments go after `--`, and its training loop under `if __name__ == "__main__":`.',
        ) from None


def _arranged(target: Target, slice_mesh: tuple[int, ...]) -> Any:
    """One slice after another, each in the order that `jax.make_mesh` gives."""
    slices = np.array(jax.devices()).reshape(target.slices, -1)
    return np.stack(
        [
            mesh_utils.create_device_mesh(slice_mesh, list(one), allow_split_physical_axes=True)
            for one in slices
        ]
    )


@contextlib.contextmanager
def _traced(user: _UsersCode, mesh: Any, labels: Mapping[str, Label]) -> Iterator[tuple[Any, float]]:
    """The step and its tokens, with its mesh set."""
    values = {name: user.choices.get(name, {}).get(label, label) for name, label in labels.items()}
    with jax.set_mesh(mesh):
        built = user.build(mesh, **values)
    step, args, tokens = built if isinstance(built, tuple | list) and len(built) == 3 else (None, None, 0)
    counted = isinstance(tokens, numbers.Real) and 0 < float(tokens) < math.inf
    if not (callable(step) and isinstance(args, tuple | list) and counted):
        raise HloError(f"`build` returned something else than it should: {_CONTRACT}")
    # `build` may have made a mesh of its own from ours, with other axis types.
    meshes = (getattr(getattr(leaf, "sharding", None), "mesh", None) for leaf in jax.tree.leaves(args))
    with jax.set_mesh(next((m for m in meshes if isinstance(m, jax.sharding.Mesh)), mesh)):
        jitted: Any = step if hasattr(step, "trace") else jax.jit(step)
        yield jitted.trace(*args), float(tokens)


def one_line(error: BaseException) -> str:
    line = " ".join(str(error).split())
    return (
        line
        if len(line) <= _LONGEST_CAUSE
        else f"{line[: _LONGEST_CAUSE // 2]} ... {line[-_LONGEST_CAUSE // 2 :]}"
    )


def _located(error: BaseException, file: str | None) -> str:
    own = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
    place = f" at line {own[-1].lineno}" if own else ""
    cause = one_line(error) or (own[-1].line if own else "")
    return f"{type(error).__name__}{place}: {cause}".removesuffix(": ")
