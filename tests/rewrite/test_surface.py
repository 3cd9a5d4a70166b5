"""The built-in passes have no tool that users lack."""

import ast
import importlib
import inspect
import re
import typing
from pathlib import Path

import hlotool
from hlotool import rewrite

ROOT = Path(__file__).parent.parent.parent
PAGE = (ROOT / "docs/kit.md").read_text()
# Where the helpers for matching, building and loops live. Prices and proofs about devices are no such thing.
HOMES = (
    "hlotool.rewrite",
    "hlotool.hlo.ancestry",
    "hlotool.hlo.attributes",
    "hlotool.hlo.builder",
    "hlotool.hlo.shape_rules",
    "hlotool.analysis.callers",
    "hlotool.analysis.collectives",
    "hlotool.analysis.effects",
    "hlotool.analysis.loops",
    "hlotool.analysis.values",
)


def private_helpers(source):
    public = [getattr(rewrite, name) for name in rewrite.__all__]
    public += [hlotool.Pass, *hlotool.PassContext.__mro__]
    public += [value for name, value in vars(rewrite.attributes).items() if f"`{name}`" in PAGE]
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and node.module.startswith(HOMES):
            for alias in node.names:
                value = getattr(importlib.import_module(node.module), alias.name)
                is_type = typing.get_origin(value) or value is rewrite.attributes.WindowDimension
                if (callable(value) or inspect.ismodule(value)) and not is_type and value not in public:
                    yield alias.name


def test_built_in_passes_import_only_public_helpers():
    files = [path for path in (ROOT / "hlotool/passes").rglob("*.py") if path.name != "choosing.py"]
    assert len(files) > 40
    assert [(path.name, name) for path in files for name in private_helpers(path.read_text())] == []


def test_a_private_helper_would_be_noticed():
    assert list(private_helpers("from hlotool.rewrite.replacing import place, replace_each")) == ["place"]


def test_every_public_name_is_described():
    assert [name for name in rewrite.__all__ if not re.search(rf"`{name}\b", PAGE)] == []
