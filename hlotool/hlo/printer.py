"""Module to text, as XLA prints it but for the signatures, which only repeat the bodies."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from hlotool.hlo.computation import Computation
    from hlotool.hlo.module import Module


def module_text(module: Module) -> str:
    header = f"HloModule {module.name}{_attribute_text(module.attrs)}"
    if module.hints:
        # So that a rewritten dump still names its machine. The loader reads this line.
        header += "\n// hlotool: " + " ".join(f"{key}={value}" for key, value in module.hints.items())
    tables = [module.source_tables] if module.source_tables else []
    computations = [computation_text(computation) for computation in module.callees_first()]
    return "\n\n".join([header, *tables, *computations]) + "\n"


def computation_text(computation: Computation) -> str:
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
