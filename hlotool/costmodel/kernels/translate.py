"""Translates a kernel's scalar program into Python that counts what the kernel does.

A grouped matmul runs a thousand scalar operations on each of thousands of steps, which is too slow to
interpret. Folded, pruned and compiled, it takes milliseconds. The code is built only from integers,
names made here and the expressions in `scalars`: no text of the dump gets into it.

Every count is multiplied by `weight`, so that one step can stand for many that are alike.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from hlotool.costmodel.kernels.program import Line, mark_live
from hlotool.costmodel.kernels.regions import is_pipeline, static_cost, walk
from hlotool.costmodel.kernels.scalars import EXPRESSIONS, IDENTITIES, function
from hlotool.hlo import kernel as k

Values = Sequence[k.Value]


@dataclass(frozen=True, slots=True)
class Event:
    """Something that is counted. `subject` is the Work, the Copy or the number of the buffer."""

    kind: str
    subject: Any = None


@dataclass(frozen=True, slots=True)
class _Scope:
    line: Line
    weight: str
    known: dict[object, str]  # expressions that have been computed already
    guessed: bool = False  # whether this code runs, or how often, depends on data

    def inside(self, header: Line) -> _Scope:
        return replace(self, line=header, known=dict(self.known))


class Translation:
    """`opaque` names the loop variables and buffers whose values can't be followed. It may grow, and the
    translation is then out of date: see `translate`."""

    def __init__(self, kernel: k.Kernel, grid: Sequence[int], opaque: set[str | int]) -> None:
        self.kernel, self.opaque = kernel, opaque
        self.events: dict[Event, int] = {}
        self.program = Line("def run(steps, memory, counts, kinds, spend):", (), None, None)
        #: For each grid axis, the positions that the code singles out, or None if all may differ.
        self.special: list[set[int] | None] = [set() for _ in grid]
        self._values: dict[k.Value, k.Value] = {k.grid_size(axis): size for axis, size in enumerate(grid)}
        self._values.update({k.grid_index(axis): f"g{axis}" for axis in range(len(grid)) if grid[axis] != 1})
        self._values.update({k.grid_index(axis): 0 for axis in range(len(grid)) if grid[axis] == 1})
        self._names = (f"x{number}" for number in itertools.count())
        self._stored = {each.buffer for each in walk(kernel.body) if isinstance(each, k.Store)}
        self._waits = any(isinstance(each, k.Wait) for each in walk(kernel.body))
        self._unknown_stops: set[k.Value] = set()
        self._singled_out: dict[Line, int] = {}
        self._loops: list[tuple[Line, str, str, set[str]]] = []

        for number in range(len(kernel.buffers)):
            self.program.add(f"m{number} = memory[{number}]", defines=f"m{number}")
            self.program.add(f"last{number} = None", defines=f"last{number}")
        self.program.add("active = was_active = moved = 0")
        self.program.add("just_started = {}")
        positions = "".join(f"g{axis}, " for axis in range(len(grid)))
        scope = _Scope(self.program.add(f"for ({positions}), weight in steps:"), "weight", {})
        fetches = {self._fetch(number, scope) for number in range(kernel.arguments)}
        self._region(kernel.body, (), scope)
        self._end_step("grid", scope)
        mark_live(self.program)
        self._multiply_out_loops()
        self._classify_axes(fetches)

    def _read(self, values: Values) -> list[k.Value]:
        return [value if isinstance(value, int) else self._values.get(value) for value in values]

    def _bind(self, names: Sequence[str], values: Values) -> None:
        self._values.update(zip(names, itertools.chain(values, itertools.repeat(None)), strict=False))

    def _count(self, event: Event, scope: _Scope, factors: Values = ()) -> None:
        slot = self.events.setdefault(event, len(self.events))
        scope.line.add(f"counts[{slot}] += {' * '.join(map(str, [scope.weight, *factors]))}", factors)

    def _end_step(self, kind: str, scope: _Scope) -> None:
        """A grid's blocks arrive during the step before. A written pipeline starts them in that one."""
        beside, weight = "was_active" if kind == "grid" else "active", scope.weight
        scope.line.add(f"kinds[{kind!r}, {beside}, {weight} and round(moved / {weight})] += {weight}")
        self._count(Event(f"active {kind}"), scope, ["active"])
        scope.line.add("was_active, active, moved = active, 0, 0")

    def _move(self, dims: Values, bits: int, scope: _Scope) -> None:
        scope.line.add(f"moved += {' * '.join(map(str, [scope.weight, bits / 8, *dims]))}", dims)

    def _fetch(self, number: int, scope: _Scope) -> Line | None:
        """A block moves whenever its position differs from that of the step before."""
        buffer = self.kernel.buffers[number]
        if buffer.index_map is None:
            return None
        position = self._region(buffer.index_map, (), scope)
        if None in position:  # it comes from data: suppose that it changes whenever it can
            position = self._read([k.grid_index(axis) for axis in buffer.axes])
        now = "(" + "".join(f"{value}, " for value in position if isinstance(value, str)) + ")"
        changed = scope.line.add(f"if last{number} != (now := {now}):", [*position, f"last{number}"])
        changed.add(f"last{number} = now")
        self._count(Event("block", number), replace(scope, line=changed))
        self._move(buffer.dims, buffer.bits, replace(scope, line=changed))
        return changed

    def _region(self, region: k.Region, arguments: Values, scope: _Scope) -> list[k.Value]:
        self._bind(region.arguments, arguments)
        if region.work != k.Work():
            self._count(Event("work", region.work), scope)
            if self._waits:
                scope.line.add("just_started.clear()")
            if region.work.matmuls:
                scope.line.add("active = 1")
        for statement in region.statements:
            _RULES[type(statement)](self, statement, scope)
        return self._read(region.yields)

    def _plain_region(self, region: k.Region, scope: _Scope) -> None:
        self._region(region, (), scope)

    def _compute(self, op: str, operands: Values, scope: _Scope) -> k.Value:
        if op == "select" and isinstance(operands[0], int):
            return operands[1 if operands[0] else 2]
        if op in ("andi", "muli") and 0 in operands:
            return 0
        if None in operands or op not in EXPRESSIONS:
            return None
        constants = [operand for operand in operands if isinstance(operand, int)]
        if len(constants) == len(operands):
            return function(op)(*constants)
        if op in IDENTITIES and operands[1] == IDENTITIES[op]:
            return operands[0]
        if op in IDENTITIES and operands[0] == IDENTITIES[op] and op not in ("subi", "divsi"):
            return operands[1]
        name = self._assign(EXPRESSIONS[op].format(*operands), operands, scope)
        if op in ("eq", "ne") and constants and scope.line.children[-1:]:
            line = scope.line.children[-1]
            if line.defines == name:
                self._singled_out[line] = constants[0]
        return name

    def _assign(self, expression: str, uses: Values, scope: _Scope, *, pure: bool = True) -> str:
        if not pure or expression not in scope.known:
            name = scope.known[expression] = next(self._names)
            scope.line.add(f"{name} = {expression}", uses, name)
        return scope.known[expression]

    def _scalar(self, scalar: k.Scalar, scope: _Scope) -> None:
        self._values[scalar.result] = self._compute(scalar.op, self._read(scalar.operands), scope)

    def _address(self, access: k.Load | k.Store, scope: _Scope) -> k.Value:
        address: k.Value = 0
        for size, index in zip(
            self.kernel.buffers[access.buffer].dims, self._read(access.indices), strict=False
        ):
            address = self._compute("addi", [self._compute("muli", [address, size], scope), index], scope)
        return None if access.buffer in self.opaque else address

    def _load(self, load: k.Load, scope: _Scope) -> None:
        address, memory = self._address(load, scope), f"m{load.buffer}"
        self._values[load.result] = None
        if address is not None:
            pure = load.buffer not in self._stored
            self._values[load.result] = self._assign(
                f"{memory}.get({address}, 0)", [address, memory], scope, pure=pure
            )

    def _store(self, store: k.Store, scope: _Scope) -> None:
        address, (value,), memory = self._address(store, scope), self._read([store.value]), f"m{store.buffer}"
        if address is None or value is None or scope.guessed:
            self.opaque.add(store.buffer)
        else:
            scope.line.add(f"{memory}[{address}] = {value}", [address, value], memory)

    def _copy(self, copy: k.Copy, scope: _Scope) -> None:
        dims = self._read(copy.dims)
        self._count(Event("copy", copy), scope)
        if None in dims:
            self._count(Event("unsized copy", copy), scope)
        else:
            self._count(Event("copied elements", copy), scope, dims)
            if "hbm" in (self.kernel.buffers[end].space for end in (copy.source, copy.target)):
                self._move(dims, copy.bits, scope)
                if copy.semaphore is not None and not copy.remote:
                    size = " * ".join(map(str, [scope.weight, copy.bits / 8, *dims]))
                    held = f"just_started.get({copy.semaphore}, 0)"
                    scope.line.add(f"just_started[{copy.semaphore}] = {held} + {size}", dims)

    def _wait(self, wait: k.Wait, scope: _Scope) -> None:
        """What was started since the last piece of work overlaps nothing."""
        stalled = scope.line.add(f"if {wait.semaphore} in just_started:")
        self._count(Event("stall"), replace(scope, line=stalled))
        size = f"just_started.pop({wait.semaphore})"
        self._count(Event("stalled bytes"), replace(scope, line=stalled, weight=size))

    def _if(self, branch: k.If, scope: _Scope) -> None:
        (condition,) = self._read([branch.condition])
        if isinstance(condition, int):
            self._bind(
                branch.results, self._region(branch.then if condition else branch.otherwise, (), scope)
            )
        elif condition is None:
            cheaper, costlier = sorted([branch.otherwise, branch.then], key=static_cost)
            if static_cost(cheaper) != static_cost(costlier):
                self._count(Event("guessed branch"), scope)
            self.opaque.update(each.buffer for each in walk(cheaper) if isinstance(each, k.Store))
            self._region(costlier, (), replace(scope, guessed=True))
            self._bind(branch.results, ())
        else:
            results = self._variables(branch.results)
            for test, region in ((condition, branch.then), (f"not {condition}", branch.otherwise)):
                inner = scope.inside(scope.line.add(f"if {test}:", [condition]))
                self._update(branch.results, results, self._region(region, (), inner), inner)
            self._bind(branch.results, results)

    def _variables(self, names: Sequence[str]) -> list[k.Value]:
        return [None if name in self.opaque else next(self._names) for name in names]

    def _update(self, names: Sequence[str], variables: Values, values: Values, scope: _Scope) -> None:
        """Assigns all at once: one value may be another of the variables."""
        values = [
            self._assign(value, [value], scope, pure=False)
            if isinstance(value, str) and value in variables
            else value
            for value in values
        ]
        for name, variable, value in zip(names, variables, values, strict=True):
            if value is None:
                self.opaque.add(name)
            elif isinstance(variable, str):
                scope.line.add(f"{variable} = {value}", [value], variable)

    def _once(self, loop: k.For | k.While, scope: _Scope) -> None:
        if any(static_cost(loop.body)):
            self._count(Event("unknown loop"), scope)
        self._region(loop.body, (), replace(scope, guessed=True))
        self._bind(loop.results, ())

    def _for(self, loop: k.For, scope: _Scope) -> None:
        bounds = self._read(loop.bounds)
        if None in bounds:
            # Pallas follows such a loop with one for the trips that unrolling leaves over.
            if loop.bounds[0] in self._unknown_stops:
                return self._bind(loop.results, ())
            if bounds[1] is None:
                self._unknown_stops.add(loop.bounds[1])
            return self._once(loop, scope)
        carried, counter, weight = self._variables(loop.results), next(self._names), next(self._names)
        self._update(loop.results, carried, self._read(loop.initial), scope)
        trips = "range({}, {}, {})".format(*bounds)
        header = scope.line.add(f"for {counter}, {weight} in spend({trips}, {scope.weight}):", bounds)
        inner = replace(scope.inside(header), weight=weight)
        self._update(loop.results, carried, self._region(loop.body, [counter, *carried], inner), inner)
        if is_pipeline(loop):
            self._end_step("pipeline", inner)
        once = f"if {weight} := len({trips}) * {scope.weight}:"
        self._loops.append((header, once, counter, {name for name in carried if isinstance(name, str)}))
        return self._bind(loop.results, carried)

    def _while(self, loop: k.While, scope: _Scope) -> None:
        names, exit_ = loop.test.arguments, next(self._names)
        if f"end of {names}" in self.opaque:
            return self._once(loop, scope)
        carried = self._variables(names)
        self._update(names, carried, self._read(loop.initial), scope)
        inner = scope.inside(scope.line.add("while spend():", [exit_]))
        go_on, *results = self._region(loop.test, carried, inner)
        if go_on is None:
            self.opaque.add(f"end of {names}")
        inner.line.add(f"if not {go_on}: break", [go_on], exit_)
        self._update(names, carried, self._region(loop.body, results, inner), inner)
        return self._bind(loop.results, results)

    def _multiply_out_loops(self) -> None:
        """A loop whose trips are all alike runs once, with their weight."""
        for header, once, counter, carried in self._loops:
            lines = [line for line in header.descendants() if line.live]
            if not any(counter in line.uses or line.defines in carried or _is_store(line) for line in lines):
                header.text = once

    def _classify_axes(self, fetches: set[Line | None]) -> None:
        lines = [line for line in self.program.descendants() if line.live and line not in fetches]
        stateful = any(map(_is_store, lines))
        for axis in range(len(self.special)):
            readers = [line for line in lines if f"g{axis}" in line.uses]
            simple = not stateful and all(line in self._singled_out for line in readers)
            self.special[axis] = {self._singled_out[line] for line in readers} if simple else None


_RULES: Mapping[type, Any] = {
    k.Scalar: Translation._scalar,
    k.Load: Translation._load,
    k.Store: Translation._store,
    k.Copy: Translation._copy,
    k.Wait: Translation._wait,
    k.If: Translation._if,
    k.For: Translation._for,
    k.While: Translation._while,
    k.Region: Translation._plain_region,
}


def translate(kernel: k.Kernel, grid: Sequence[int], unknown: Iterable[int]) -> Translation:
    """`unknown` are the buffers that start with contents that we don't have."""
    opaque: set[str | int] = set(unknown)
    opaque.update(copy.target for copy in walk(kernel.body) if isinstance(copy, k.Copy))
    while True:
        before = len(opaque)
        translation = Translation(kernel, grid, opaque)
        if len(opaque) == before:
            return translation


def _is_store(line: Line) -> bool:
    return line.text.startswith(f"{line.defines}[")
