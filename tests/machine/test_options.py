import importlib
import inspect

import pytest

import hlotool
from hlotool.machine.machine import vmem_limit_bytes
from hlotool.machine.options import MachineOptions, ModelOptions, options_of
from hlotool.passes.schedule import Schedule
from hlotool.rewrite.options import parse_options
from hlotool.tools.budgets.limits import Budget

MACHINE, MODEL = set(options_of(MachineOptions)), set(options_of(ModelOptions))


def command(name):
    return importlib.import_module(f"hlotool.cli.{name}").command


@pytest.mark.parametrize(
    ("name", "functions", "keywords"),
    [
        ("analyze", ["estimate"], MODEL),
        ("diff", ["diff"], MODEL),
        ("whatif", ["whatif"], MODEL),
        ("opt", ["optimize", "run_passes", "inside_xla"], MODEL),
        ("compare", ["compare"], MACHINE),
        ("dump", ["dump", "dump_script"], MACHINE),
        ("plan", ["plan"], MODEL - {"chip", "topology"}),  # it takes several of those
    ],
)
def test_each_field_is_a_flag_and_a_keyword(name, functions, keywords):
    assert keywords <= {parameter.name for parameter in command(name).params}
    for function in (getattr(hlotool, name) for name in functions):
        assert keywords <= inspect.signature(function).parameters.keys()
        with pytest.raises(TypeError, match="chips_per_host"):
            function(chips_per_host=4)


@pytest.mark.parametrize(("text", "size"), [("96MB", 96_000_000), ("0.5GiB", 1 << 29), ("64 mib", 1 << 26)])
def test_every_option_reads_a_size_alike(text, size):
    assert vmem_limit_bytes(text) == size
    assert Budget(max_peak_memory=text)._limits(1)["peak_hbm_bytes"] == size
    assert parse_options(f"memory_limit={text}", Schedule, "schedule") == {"memory_limit": size}
    parsed = command("whatif").make_context("whatif", ["-", "--gradient-size", text])
    assert parsed.params["gradient_size"] == size
