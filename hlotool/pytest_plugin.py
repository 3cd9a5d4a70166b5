"""Fixtures for testing HLO: golden files, budgets and equal results.

pytest loads this in every project that has hlotool installed, so it imports nothing of weight until a
fixture is used.
"""

from __future__ import annotations

import os
import re
import warnings
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from hlotool.hlo import Module

_UPDATE = "--update-hlo-golden"
_UPDATE_BASELINE = "--update-hlo-baseline"
_LONGEST_NAME = 120
_WRITTEN = "hlo_golden_written"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("hlotool").addoption(
        _UPDATE, action="store_true", help="Write the hlo_golden files that are missing or differ."
    )
    parser.getgroup("hlotool").addoption(
        _UPDATE_BASELINE, action="store_true", help="Store each step of hlo_budget as its .json baseline."
    )
    parser.addini(
        "hlo_golden_dir", "Where hlo_golden keeps its files. By default, golden/ beside each test file."
    )


def pytest_terminal_summary(terminalreporter: Any) -> None:
    reports = [report for group in terminalreporter.stats.values() for report in group]
    facts = {fact for r in reports for fact in getattr(r, "user_properties", ()) if fact[0] == _WRITTEN}
    for _, path in sorted(facts):
        terminalreporter.write_line(f"wrote {path}")


@pytest.fixture
def hlo_golden(request: pytest.FixtureRequest) -> Callable[..., None]:
    """`hlo_golden(hlo, name=None)` fails unless the HLO is that of its golden file.

    Names, ids and metadata are ignored. `name` tells several files of one test apart, or is a `Path`.
    """
    seen: list[Path] = []

    def check(hlo: Any, name: str | Path | None = None) -> None:
        __tracebackhide__ = True
        from hlotool.testing.golden import write_golden

        module, path = _as_module(hlo), _golden_path(request, name)
        if name is None and path in seen:
            pytest.fail("hlo_golden was called twice in one test: give each call a name.", pytrace=False)
        seen.append(path)
        if (problem := _golden_problem(module, path)) is None:
            return
        if not request.config.getoption(_UPDATE):
            pytest.fail(f"{problem}\n\nIf the new HLO is right, run pytest {_UPDATE}", pytrace=False)
        write_golden(module, path)
        request.node.user_properties.append((_WRITTEN, str(path)))

    return check


@pytest.fixture
def hlo_budget(request: pytest.FixtureRequest) -> Callable[..., Any]:
    """`hlo_budget(hlo, max_step_time="3ms", chip="v6e", ...)` fails if the estimate is over a budget.

    The keywords are those of `hlotool.check_budget`, with `baseline` relative to the test file. It returns
    the estimate.
    """

    def check(hlo: Any, **options: Any) -> Any:
        __tracebackhide__ = True
        from hlotool.tools.budgets import check_budget, store_baseline

        module = _as_module(hlo)
        if options.get("baseline") is not None:
            path = options["baseline"] = request.path.parent / options["baseline"]
            if path.suffix == ".json" and request.config.getoption(_UPDATE_BASELINE):
                store_baseline(module, **options)
                request.node.user_properties.append((_WRITTEN, str(path)))
            elif path.suffix == ".json" and not path.exists():
                pytest.fail(f"{path} doesn't exist yet: run pytest {_UPDATE_BASELINE}", pytrace=False)
        result = check_budget(module, **options)
        if not result:
            pytest.fail(str(result), pytrace=False)
        for warning in result.warnings:
            warnings.warn(warning, stacklevel=2)
        return result.estimate

    return check


@pytest.fixture
def hlo_equivalent() -> Callable[..., None]:
    """`hlo_equivalent(before, after)` fails unless both modules run on CPU devices and agree."""

    def check(before: Any, after: Any, **options: Any) -> None:
        __tracebackhide__ = True
        from hlotool.tools.verify import check_equivalence

        if not (verdict := check_equivalence(_as_module(before), _as_module(after), **options)):
            pytest.fail(str(verdict), pytrace=False)

    return check


def _as_module(hlo: Any) -> Module:
    """From a module, HLO text, a path, or what JAX's `lower` or `compile` returns."""
    from hlotool.hlo import Module
    from hlotool.inputs.loading import load, parse

    if isinstance(hlo, Module):
        return hlo
    if isinstance(hlo, os.PathLike):
        return load(hlo)
    if hasattr(hlo, "as_text"):
        return parse(hlo.as_text("hlo") if hasattr(hlo, "compile") else hlo.as_text())
    if not isinstance(hlo, str):
        raise TypeError(f"expected a module, HLO text, a path or a compiled JAX function, not {type(hlo)}")
    return parse(hlo)


def _golden_problem(module: Module, path: Path) -> str | None:
    from hlotool.hlo import HloError
    from hlotool.testing.golden import golden_difference

    if not path.exists():
        return f"{path} doesn't exist yet"
    try:
        difference = golden_difference(module, path)
    except HloError as error:
        return f"the golden file can't be read: {error}"
    return difference and f"the HLO differs from its golden file:\n{difference}"


def _golden_path(request: pytest.FixtureRequest, name: str | Path | None) -> Path:
    if isinstance(name, Path):
        return request.path.parent / name
    folder = request.path.parent / "golden"
    if shared := request.config.getini("hlo_golden_dir"):
        # Mirrors the tests, so that two files of one name don't share golden files.
        root = request.config.rootpath / shared
        beside = request.path.parent.is_relative_to(root.parent)
        base = root.parent if beside else Path(os.path.commonpath([root, request.path]))
        folder = root / request.path.parent.relative_to(base)
    test = ".".join(request.node.nodeid.split("::")[1:]) + (f".{name}" if name else "")
    return folder / request.path.stem / f"{_file_name(test)}.hlo"


def _file_name(test: str) -> str:
    """Where characters had to go, a checksum keeps `[a/b]` and `[a b]` apart."""
    plain = test.replace("[", ".").replace("]", "")
    safe = re.sub(r"[^\w.=+-]", "_", plain)[:_LONGEST_NAME]
    return safe if safe == plain else f"{safe}.{zlib.crc32(test.encode()):08x}"
