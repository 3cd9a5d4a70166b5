"""Describes what the hlotool on the path offers. Run by a release, it stores that for later ones to keep:

python tests/released/surface.py tests/released/VERSION
"""

import inspect
import json
import pkgutil
import sys
from pathlib import Path

import click
from click.testing import CliRunner

from hlotool.cli import main

INPUTS = Path(__file__).parent / "inputs"

# What the docs teach, outside `hlotool.__all__`.
TAUGHT = [
    "hlotool.passes:DecomposeCollectives",
    "hlotool.passes:Fusion",
    "hlotool.passes:OverDecompose",
    "hlotool.passes:Schedule",
    "hlotool.passes.schedule:Schedule",
    "hlotool.costmodel.kernels:KernelOptions",
    "hlotool.costmodel.kernels:kernel_works",
    "hlotool.costmodel.memory:peak_memory",
    "hlotool.xla.kernels:read_kernel",
]
METHODS = {
    "Builder": "op constant full parameter convert reshape slice dynamic_slice dynamic_update_slice element clone",
    "Computation": "find replace remove reorder",
    "Finding": "to_dict",
    "Instruction": "set_operand set_operands set_control_predecessors replace_uses_with attr string integer ints flag callee",
    "Module": "computation instructions find copy add_computation new_channel_id",
    "PassContext": "changed declined",
    "Shape": "with_dims with_dtype parse",
}
BUILT_BY_HLOTOOL_ALONE = {"Computation", "Finding", "Instruction", "Module", "Pass", "PassContext", "Shape"}

STEP = str(INPUTS / "step.hlo")
REPORTS = {
    "analyze": ["analyze", STEP, "--findings", "--format", "json"],
    "perfetto": ["analyze", STEP, "--format", "perfetto"],
    "compare": ["compare", str(INPUTS / "profile.trace.json"), STEP, "--format", "json"],
    "diff": ["diff", STEP, str(INPUTS / "wider.hlo"), "--format", "json"],
    "whatif": ["whatif", STEP, "--format", "json"],
    "plan": ["plan", str(INPUTS / "job.py"), "--chip", "v5e", "--topology", "2x2", "--format", "json"],
}


def callables():
    import hlotool

    names = [
        f"hlotool:{name}" for name in hlotool.__all__ if name not in {"HloError", *BUILT_BY_HLOTOOL_ALONE}
    ]
    methods = [f"hlotool:{owner}.{name}" for owner, members in METHODS.items() for name in members.split()]
    return [*names, *methods, *TAUGHT]


def parameters(name):
    """Each parameter's kind, and whether it must be given."""
    signature = inspect.signature(pkgutil.resolve_name(name))
    return {p.name: [p.kind.name, p.default is p.empty] for p in signature.parameters.values()}


def flags(name):
    """Each spelling of each option: whether it takes a value, whether it repeats, and its choices."""
    command = main.get_command(click.Context(main), name)
    return {
        spelling: [not option.is_flag, option.multiple, list(getattr(option.type, "choices", ()))]
        for option in command.params
        if isinstance(option, click.Option)
        for spelling in [*option.opts, *option.secondary_opts]
    }


def report(name, saved_search):
    save = ["--save", str(saved_search)] if name == "plan" else []
    result = CliRunner().invoke(main, [*REPORTS[name], *save], catch_exceptions=False)
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def store(folder):
    import hlotool
    from hlotool.testing.golden import write_golden

    surface = {
        "parameters": {name: parameters(name) for name in callables()},
        "flags": {name: flags(name) for name in main.list_commands(click.Context(main))},
    }
    (folder / "surface.json").write_text(json.dumps(surface) + "\n")
    for name in REPORTS:
        (folder / f"{name}.json").write_text(json.dumps(report(name, folder / "search.jsonl")) + "\n")
    write_golden(hlotool.load(STEP), folder / "golden.hlo")


if __name__ == "__main__":
    store(Path(sys.argv[1]))
