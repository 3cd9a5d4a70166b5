"""One of the two modules under comparison, in the forms in which it is run."""

from __future__ import annotations

from functools import cached_property

from hlotool.hlo import Module
from hlotool.tools.verify.jitter import jittered
from hlotool.tools.verify.widen import widened
from hlotool.xla.execute import Executable
from hlotool.xla.markers import replace_markers
from hlotool.xla.portable import drop_control_edges, portable


class Runnable:
    """Each form is compiled when it is first needed."""

    def __init__(self, original: Module, keep_structure: bool = False) -> None:
        self._original = original.copy()
        drop_control_edges(self._original)
        replace_markers(self._original)
        self._keep_structure = keep_structure
        self.module = portable(self._original)
        self.results = self.module.entry.root.operands
        self.signature = {
            "devices": [str(self.module.num_partitions)],
            "arguments": [parameter.shape.bare for parameter in self.module.entry.parameters],
            "results": [result.shape.bare for result in self.results],
        }

    @cached_property
    def wide(self) -> Executable:
        return Executable(widened(self.module))

    @cached_property
    def jittered(self) -> Executable:
        return Executable(jittered(widened(self.module)))

    @cached_property
    def native(self) -> Executable:
        return Executable(
            portable(self._original, keep_structure=True) if self._keep_structure else self.module
        )

    def describe(self, number: int) -> str:
        return f"result {number} ({self.results[number].name}, {self.results[number].shape.bare})"
