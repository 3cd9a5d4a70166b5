"""A module: computations, one of them the entry, and the source of fresh names and channel ids."""

from __future__ import annotations

import re
from collections.abc import Iterator

from hlotool.hlo import opcodes
from hlotool.hlo.computation import Computation
from hlotool.hlo.errors import HloError
from hlotool.hlo.gc_pause import gc_paused
from hlotool.hlo.instruction import Instruction
from hlotool.hlo.limits import MAX_CALL_DEPTH, MAX_DEVICES, MAX_FUSED
from hlotool.hlo.names import legal_name

_NUMBER_SUFFIX = re.compile(r"\.\d+$")


class Module:
    """`str(module)` is HLO text that XLA reads."""

    def __init__(self, name: str, source: str | None = None) -> None:
        self.name = name
        self.source = source
        """The file that it came from, for error messages."""
        self.loaded_as: tuple[str, ...] = ()
        """The words by which a command finds it: a path or `-m NAME`, any --module, and for a script `--`
        and its arguments. A copy, which may be edited, has none."""
        self.attrs: dict[str, str] = {}
        """The header's attributes, each as its HLO text."""
        self.source_tables = ""
        """The tables of files, functions and stack frames, as written."""
        self.hints: dict[str, str] = {}
        """What the dump says of its machine: chip, topology and so on, as the command line spells them."""
        self.notes: list[str] = []
        """Sentences for the user on how it was loaded."""
        self._computations: dict[str, Computation] = {}
        self._entry: Computation | None = None
        self._names: set[str] | None = None
        self._next_suffix: dict[str, int] = {}
        self._last_channel_id: int | None = None

    @property
    def computations(self) -> tuple[Computation, ...]:
        return tuple(self._computations.values())

    @property
    def entry(self) -> Computation:
        if self._entry is None:
            raise HloError(f"the module {self.name} has no entry computation", source=self.source)
        return self._entry

    @entry.setter
    def entry(self, computation: Computation) -> None:
        self._entry = computation

    @property
    def is_scheduled(self) -> bool:
        return self.attrs.get("is_scheduled") == "true"

    @is_scheduled.setter
    def is_scheduled(self, scheduled: bool) -> None:
        others = {name: value for name, value in self.attrs.items() if name != "is_scheduled"}
        self.attrs = {"is_scheduled": "true", **others} if scheduled else others

    @property
    def num_partitions(self) -> int:
        return self._count("num_partitions")

    @property
    def replica_count(self) -> int:
        return self._count("replica_count")

    def _count(self, name: str) -> int:
        value = self.attrs.get(name, "1")
        if not re.fullmatch(r"[0-9]{1,9}", value) or not 1 <= int(value) <= MAX_DEVICES:
            raise HloError(
                f"{name}={value[:40]} is not a count from 1 to {MAX_DEVICES:,}",
                hint="Correct the HloModule line.",
                source=self.source,
            )
        return int(value)

    def computation(self, name: str) -> Computation:
        return self._computations[name]

    def instructions(self) -> Iterator[Instruction]:
        """Every instruction of every computation, fused ones included."""
        for computation in self.computations:
            yield from computation.instructions

    def find(self, *opcodes: str) -> list[Instruction]:
        return [instruction for instruction in self.instructions() if instruction.opcode in opcodes]

    def callees_first(self, roots: tuple[Computation, ...] | None = None) -> list[Computation]:
        """`roots` (by default all computations) and all that they call, each after its callees."""
        depths: dict[Computation, int] = {}
        opened_sizes: dict[Computation, int] = {}
        path: list[Computation] = []

        def visit(computation: Computation) -> None:
            path.append(computation)
            depth, size = 0, len(computation._members)
            for instruction in computation._members:
                if instruction.opcode in opcodes.NEVER_CALLS:
                    continue
                for callee in instruction.callees:
                    if callee in path:
                        raise instruction.error(f"it calls {callee.name} from inside it, which is a cycle")
                    if callee not in depths and len(path) <= MAX_CALL_DEPTH:
                        visit(callee)
                    depth = max(depth, depths.get(callee, MAX_CALL_DEPTH) + 1)
                    if depth > MAX_CALL_DEPTH:
                        raise instruction.error(f"computations nest more than {MAX_CALL_DEPTH} calls deep")
                    if instruction.opcode not in ("while", "conditional"):
                        size += opened_sizes[callee]
                        if opened_sizes[callee] > MAX_FUSED and instruction.opcode != "call":
                            raise instruction.error(f"it opens into more than {MAX_FUSED:,} instructions")
            opened_sizes[computation] = size
            depths[path.pop()] = depth

        for root in roots or self.computations:
            if root not in depths:
                visit(root)
        return list(depths)

    def control_computations(self) -> list[Computation]:
        """The entry and the loops, calls and branches under it: where instructions run one by one."""
        found = {self.entry: None}
        pending = [self.entry]
        while pending:
            for instruction in pending.pop().instructions:
                if instruction.opcode in opcodes.CONTROL_FLOW:
                    fresh = [callee for callee in instruction.callees if callee not in found]
                    found.update(dict.fromkeys(fresh))
                    pending.extend(fresh)
        return list(found)

    def add_computation(self, name: str) -> Computation:
        """An empty computation, to be filled with a `Builder` and given a `root`."""
        computation = Computation(self, self.unique_name(name))
        self._computations[computation.name] = computation
        return computation

    def clone_computation(self, original: Computation) -> Computation:
        """A copy under fresh names. It shares its callees, and keeps its channel ids."""
        clone = self.add_computation(original.name)
        clone._copy_from(original, {old: self.unique_name(old.name) for old in original.instructions})
        return clone

    def remove_unused_computations(self) -> int:
        used = set(self.callees_first((self.entry,)))
        before = len(self._computations)
        self._computations = {name: kept for name, kept in self._computations.items() if kept in used}
        return before - len(used)

    def unique_name(self, wanted: str) -> str:
        """A name that no instruction or computation has had, and that XLA takes."""
        if self._names is None:
            self._names = {*self._computations}
            self._names.update(i.name for c in self._computations.values() for i in c._members)
        name = legal_name(wanted)
        stem = _NUMBER_SUFFIX.sub("", name)
        while name in self._names:
            self._next_suffix[stem] = self._next_suffix.get(stem, 0) + 1
            name = f"{stem}.{self._next_suffix[stem]}"
        self._names.add(name)
        return name

    def new_channel_id(self) -> int:
        if self._last_channel_id is None:
            members = (i for c in self._computations.values() for i in c._members)
            self._last_channel_id = max((i.integer("channel_id", 0) for i in members), default=0)
        self._last_channel_id += 1
        return self._last_channel_id

    def copy(self, *, entry: Computation | None = None) -> Module:
        """An independent module with the same text, or with only `entry` and what it calls."""
        clone = Module(self.name, self.source)
        clone.attrs, clone.hints, clone.notes = dict(self.attrs), dict(self.hints), list(self.notes)
        clone.source_tables = self.source_tables
        with gc_paused():
            for computation in self.callees_first((entry,)) if entry else self.computations:
                copy = clone._computations[computation.name] = Computation(clone, computation.name)
                copy._copy_from(computation)
        clone.entry = clone._computations[(entry or self.entry).name]
        if entry and entry is not self.entry:
            for name in ("entry_computation_layout", "input_output_alias", "buffer_donor"):
                clone.attrs.pop(name, None)
            clone.hints.pop("values", None)
        return clone

    def __deepcopy__(self, memo: dict[int, object]) -> Module:
        return self.copy()

    def __str__(self) -> str:
        """As XLA prints it but for the signatures, which only repeat the bodies."""
        header = f"HloModule {self.name}{_attribute_text(self.attrs)}"
        if self.hints:
            # So that a rewritten dump still names its machine. The loader reads this line.
            header += "\n// hlotool: " + " ".join(f"{key}={value}" for key, value in self.hints.items())
        tables = [self.source_tables] if self.source_tables else []
        computations = [_computation_text(computation) for computation in self.callees_first()]
        return "\n\n".join([header, *tables, *computations]) + "\n"

    def __repr__(self) -> str:
        return f"<Module {self.name}, {len(self._computations)} computations>"


def _computation_text(computation: Computation) -> str:
    entry = "ENTRY " if computation is computation.module.entry else ""
    root = computation.root
    return "\n".join(
        [
            f"{entry}%{computation.name} {{",
            *[f"  ROOT {i}" if i is root else f"  {i}" for i in computation.instructions],
            f"}}{_attribute_text(computation.attrs)}",
        ]
    )


def _attribute_text(attributes: dict[str, str]) -> str:
    return "".join(f", {name}={value}" for name, value in attributes.items())
