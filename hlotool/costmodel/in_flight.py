"""Transfers that are under way, and how they share links, SparseCores and HBM as time passes."""

from __future__ import annotations

import math
from collections import deque
from dataclasses import dataclass
from itertools import islice

from hlotool.costmodel.cost import Transfer
from hlotool.hlo import Instruction
from hlotool.machine.machine import Machine

_QUEUE_DEPTH = 32  # transfers further back than this wait their turn, whatever they use
_NEGLIGIBLE_SECONDS = 1e-13


@dataclass(slots=True, eq=False)
class Flight:
    instruction: Instruction
    transfer: Transfer
    remaining: float
    chain: object = None
    """If set, it moves only during the steps of that chain."""
    started: float = math.nan
    ended: float = math.nan


class InFlight:
    """Each driver works through its transfers in order; different drivers share a link equally.

    Prefetches take only the HBM bandwidth that ops and collectives leave over.
    """

    def __init__(self, machine: Machine) -> None:
        self.now = 0.0
        self._machine = machine
        self._queue: deque[Flight] = deque()
        self._prefetches: deque[Flight] = deque()

    @property
    def pending(self) -> list[Flight]:
        return [*self._queue, *self._prefetches]

    def issue(self, flight: Flight) -> None:
        (self._prefetches if flight.transfer.resource == "dma" else self._queue).append(flight)

    def run(self, seconds: float, hbm_seconds: float, *, drives: bool = True, chain: object = None) -> float:
        """Lets an op of the TensorCore pass, and returns the HBM time that was left unused.

        `drives` is false for an op that can't advance a fused collective, as a kernel can't.
        """
        start, taken = self.now, 0.0
        if self._queue:
            taken = self._advance(start + seconds, None, drives, chain)
            taken += self._hold_up(hbm_seconds + taken - seconds, drives, chain)
        else:
            self.now += seconds
        return self._prefetch(start, self.now - start - hbm_seconds - taken)

    def _hold_up(self, owed: float, drives: bool, chain: object) -> float:
        """Moves on until an op has had the HBM time that it is owed. Returns what transfers take."""
        taken = 0.0
        while owed > _NEGLIGIBLE_SECONDS:
            moving = self._moving(False, drives, chain)
            left_over = 1 - sum(speed * self._hbm_share(flight.transfer) for flight, speed in moving)
            served = owed / left_over if left_over > 0 else math.inf
            step = min([served, *(flight.remaining / speed for flight, speed in moving)])
            taken += self._move(moving, step)
            self.now += step
            owed = 0 if step == served else owed - step * left_over
        return taken

    def wait(self, flight: Flight) -> None:
        """Lets the TensorCore stand idle until a transfer is over."""
        if not math.isnan(flight.ended):
            return
        if flight.transfer.resource == "dma":
            ahead = 0.0
            for queued in self._prefetches:
                ahead += queued.remaining
                if queued is flight:
                    break
            start = self.now
            self._advance(start + ahead, None, True, None)
            self._prefetch(start, ahead + _NEGLIGIBLE_SECONDS)
        else:
            start = self.now
            taken = self._advance(math.inf, flight, True, None)
            self._prefetch(start, self.now - start - taken)

    def _advance(self, until: float, awaited: Flight | None, drives: bool, chain: object) -> float:
        """Moves on to a time, or to the end of a transfer. Returns the HBM time that transfers took."""
        taken = 0.0
        while self.now < until and (awaited is None or math.isnan(awaited.ended)):
            moving = self._moving(awaited is not None, drives, chain)
            step = min([until - self.now, *(flight.remaining / speed for flight, speed in moving)])
            taken += self._move(moving, step)
            self.now = until if step == until - self.now else self.now + step
        return taken

    def _move(self, moving: list[tuple[Flight, float]], step: float) -> float:
        taken = 0.0
        for flight, speed in moving:
            if math.isnan(flight.started):
                flight.started = self.now
            flight.remaining -= step * speed
            taken += step * speed * self._hbm_share(flight.transfer)
            if flight.remaining <= _NEGLIGIBLE_SECONDS * (1 + flight.transfer.seconds):
                flight.ended = self.now + step
                self._queue.remove(flight)
        return taken

    def _moving(self, idle: bool, drives: bool, chain: object) -> list[tuple[Flight, float]]:
        """The transfers that make progress now, each with its share of full speed."""
        claimed: dict[str, int] = {}
        free_sparsecores = max(self._machine.sparsecores, 1)
        moving = []
        candidates = list(islice(self._queue, _QUEUE_DEPTH))
        for flight in candidates:
            transfer = flight.transfer
            is_driven = idle or (drives and (flight.chain is None or flight.chain == chain))
            if transfer.driver == "fused" and not is_driven:
                continue
            blocked = (
                transfer.links & claimed.get(transfer.driver, 0) or transfer.sparsecores > free_sparsecores
            )
            claimed[transfer.driver] = claimed.get(transfer.driver, 0) | transfer.links
            if not blocked:
                free_sparsecores -= transfer.sparsecores
                moving.append(flight)
        speeds = [
            (flight, 1 / max(sum(bool(flight.transfer.links & other.transfer.links) for other in moving), 1))
            for flight in moving
        ]
        hbm_share = sum(speed * self._hbm_share(flight.transfer) for flight, speed in speeds)
        return [(flight, speed / hbm_share) for flight, speed in speeds] if hbm_share > 1 else speeds

    def _hbm_share(self, transfer: Transfer) -> float:
        """The part of HBM's bandwidth that it takes at full speed."""
        return transfer.hbm_bytes / (transfer.seconds * self._machine.hbm_rate or 1)

    def _prefetch(self, start: float, spare: float) -> float:
        """Gives spare HBM time, which arose since `start`, to the prefetches. Returns what is left."""
        total, scale = spare, (self.now - start) / spare if spare > 0 else 0
        while self._prefetches and spare > 0:
            flight = self._prefetches[0]
            if math.isnan(flight.started):
                flight.started = start + (total - spare) * scale
            step = min(spare, flight.remaining)
            spare, flight.remaining = spare - step, flight.remaining - step
            if flight.remaining <= _NEGLIGIBLE_SECONDS:
                flight.ended = start + (total - spare) * scale
                self._prefetches.popleft()
        return max(spare, 0.0)
