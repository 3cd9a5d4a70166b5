"""Plays a computation's instructions in order, with transfers running beside the TensorCore."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache

from hlotool.analysis.asynchronous import start_of
from hlotool.costmodel.control import Choices, Control
from hlotool.costmodel.cost import FREE, OpCost
from hlotool.costmodel.in_flight import Flight, InFlight
from hlotool.hlo import Computation, Instruction, opcodes
from hlotool.machine.machine import Machine


@dataclass(frozen=True, slots=True)
class Span:
    """A stretch of one lane, in seconds from the start of its computation."""

    instruction: Instruction
    lane: str
    """One of "tensorcore", "wait", "control", or the resource of a transfer."""
    start: float
    seconds: float
    cost: OpCost = FREE
    """For a wait, the instruction and the cost are those of what is waited for."""
    body: Timeline | None = None
    """For control flow: one run of what it calls, which happens `repeats` times."""
    repeats: int = 1


@dataclass(slots=True, eq=False)
class Timeline:
    """One run of a computation. Loops are nested, not unrolled."""

    computation: Computation
    seconds: float = 0.0
    hbm_seconds: float = 0.0
    spans: list[Span] = field(default_factory=list)
    notes: list[tuple[Instruction, OpCost]] = field(default_factory=list)
    """Each instruction that comes with an assumption, or that couldn't be costed."""
    played: list[tuple[Instruction, OpCost | tuple[Timeline, int]]] = field(default_factory=list)
    """In order, each with its cost, or with what it calls and how often."""


_Costs = Callable[[Instruction], OpCost]
_UNKNOWN_TRIPS = "the loop's trip count is unknown, so it counts once{} (see --trip-count)"
_LONGEST_SECONDS = 1e100  # far enough from the largest float that no total overflows
_COSTLIEST_BRANCH = OpCost(assumptions=("A conditional counts as its costliest branch.",))


def play(computation: Computation, machine: Machine, costs: _Costs, trips: Control) -> Timeline:
    """Each computation is played once, however often it runs."""

    @cache
    def once(computation: Computation) -> Timeline:
        return _Run(Timeline(computation), machine).play(costs, trips, once)

    return once(computation)


def replay(timeline: Timeline, machine: Machine, changed: Mapping[Instruction, OpCost]) -> Timeline:
    """The same order, trips and branches with other costs. Only what a change touches is played again."""
    touched = {instruction.computation for instruction in changed}

    @cache
    def once(old: Timeline) -> Timeline:
        bodies = [span.body for span in old.spans if span.body]
        if old.computation not in touched and all(once(body) is body for body in bodies):
            return old
        run = _Run(Timeline(old.computation), machine)
        for instruction, what in old.played:
            if isinstance(what, OpCost):
                run.op(instruction, changed.get(instruction, what))
            else:
                run.call(instruction, once(what[0]), what[1])
        return run.finish()

    return once(timeline)


class _Run:
    def __init__(self, timeline: Timeline, machine: Machine) -> None:
        self._timeline, self._machine = timeline, machine
        self._engines = InFlight(machine)
        self._flights: dict[Flight, OpCost] = {}
        self._started: dict[object, Flight] = {}
        self._chains: dict[Instruction | None, object] = {}

    def play(self, costs: _Costs, trips: Control, play_callee: Callable[[Computation], Timeline]) -> Timeline:
        timeline = self._timeline
        chosen: Choices = {}
        for choices, assumptions in trips.slowest(timeline.computation, lambda c: play_callee(c).seconds):
            chosen |= choices
            timeline.notes.append((next(iter(choices)), OpCost(assumptions=assumptions)))
        for instruction in timeline.computation.instructions:
            if instruction.opcode in opcodes.CONTROL_FLOW:
                self._control(instruction, list(map(play_callee, instruction.callees)), trips, chosen)
            elif (cost := costs(instruction)) is not FREE:
                self.op(instruction, cost)
        return self.finish()

    def finish(self) -> Timeline:
        timeline = self._timeline
        for flight in self._engines.pending:
            self._wait(flight)
        for flight, cost in self._flights.items():
            lane, seconds = flight.transfer.resource, flight.ended - flight.started
            timeline.spans.append(Span(flight.instruction, lane, flight.started, seconds, cost))
        timeline.seconds = self._engines.now
        return timeline

    def op(self, instruction: Instruction, cost: OpCost) -> None:
        self._timeline.played.append((instruction, cost))
        if cost.assumptions or cost.unmodelled:
            self._timeline.notes.append((instruction, cost))
        self._timeline.hbm_seconds += cost.hbm_bytes / self._machine.hbm_rate
        if cost.core_seconds:
            self._compute(instruction, cost)
        if cost.phase == "start":
            self._chains[instruction] = instruction if cost.chain is None else cost.chain
        if cost.transfer and cost.transfer.seconds:
            self._issue(instruction, cost)
        elif cost.phase == "done":
            # A done whose start isn't here finishes a transfer that its own computation waited for.
            flight = self._started.get(cost.chain or self._chains.get(start_of(instruction)))
            if flight:
                self._wait(flight)

    def _compute(self, instruction: Instruction, cost: OpCost) -> None:
        engines, start = self._engines, self._engines.now
        engines.run(cost.core_seconds, cost.hbm_seconds, drives=not cost.is_kernel, chain=cost.chain)
        self._timeline.spans.append(Span(instruction, "tensorcore", start, engines.now - start, cost))

    def _issue(self, instruction: Instruction, cost: OpCost) -> None:
        transfer = cost.transfer
        assert transfer is not None
        flight = Flight(
            instruction, transfer, transfer.seconds, cost.chain if transfer.driver == "fused" else None
        )
        self._flights[flight] = cost
        if cost.phase == "start":
            self._started[self._chains[instruction]] = flight
        self._engines.issue(flight)
        if not cost.phase or transfer.driver == "blocking":
            self._wait(flight)
        elif transfer.lead_seconds:
            start = self._engines.now
            self._engines.run(transfer.lead_seconds, 0, chain=cost.chain)
            self._timeline.spans.append(Span(instruction, "wait", start, transfer.lead_seconds, cost))

    def _wait(self, flight: Flight) -> None:
        start = self._engines.now
        self._engines.wait(flight)
        if waited := self._engines.now - start:
            self._timeline.spans.append(
                Span(flight.instruction, "wait", start, waited, self._flights[flight])
            )

    def _control(
        self, instruction: Instruction, bodies: list[Timeline], trips_of: Control, chosen: Choices
    ) -> None:
        if instruction.opcode == "while":
            trips = chosen[instruction] if instruction in chosen else trips_of(instruction)
            if trips is None:
                limit = trips_of.at_most(instruction)
                reason = _UNKNOWN_TRIPS.format(f", though it may run {limit:,} times" if limit else "")
                self._timeline.notes.append((instruction, OpCost(unmodelled=reason)))
            trips = 1 if trips is None else trips
            condition, body = bodies
            runs = [(condition, trips + 1), (body, trips)]
        elif instruction in chosen:
            runs = [(bodies[chosen[instruction]], 1)]
        else:
            runs = [(max(bodies, key=lambda body: body.seconds), 1)]
            if len(bodies) > 1:
                self._timeline.notes.append((instruction, _COSTLIEST_BRANCH))
        for body, repeats in runs:
            self.call(instruction, body, repeats)

    def call(self, instruction: Instruction, body: Timeline, repeats: int) -> None:
        self._timeline.played.append((instruction, (body, repeats)))
        start, seconds = self._engines.now, body.seconds * repeats
        if seconds > _LONGEST_SECONDS:
            raise instruction.error(
                f"it would run for more than {_LONGEST_SECONDS:.0e} seconds",
                hint="Check the trip counts of its loops, or give them with --trip-count.",
            )
        self._engines.run(seconds, min(body.hbm_seconds * repeats, seconds), drives=False)
        self._timeline.hbm_seconds += body.hbm_seconds * repeats
        span = Span(instruction, "control", start, self._engines.now - start, body=body, repeats=repeats)
        self._timeline.spans.append(span)
