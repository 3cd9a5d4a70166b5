"""What a step is compared with. Its dump is estimated again, so that a better model moves both sides."""

from __future__ import annotations

import base64
import hashlib
import json
import lzma
import math
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import numpy as np

from hlotool.costmodel.estimate import SCHEMA, Estimate
from hlotool.hlo import HloError, Module
from hlotool.inputs import raw
from hlotool.inputs.loading import load, parse
from hlotool.inputs.reading import read_path
from hlotool.machine.options import ModelOptions, options_of
from hlotool.tools.analyze import estimate
from hlotool.tools.analyze.request import REQUESTS, Request
from hlotool.tools.diff import options_for_side

_MACHINE = ("chip", "topology", "slices", "devices")
_SETTINGS = ("vmem_limit_bytes", "collectives", "flags")
_WHAT_IT_TAKES = "Give a JSON report of `hlotool analyze`, or a dump. `--format baseline` writes one."


def whole_input(result: Estimate) -> dict[str, Any]:
    """The key `input` of a report that needs no other file."""
    request = REQUESTS[result]
    packed = lzma.compress(str(request.module).encode("utf-8", "surrogateescape"), preset=1)
    return {"input": {"options": _stored_options(request), "hlo_xz": base64.b64encode(packed).decode()}}


def linked_input(result: Estimate, report: Path | None) -> dict[str, Any]:
    """The key `input` of a report that is stored at `report`, if its dump is stored too."""
    request = REQUESTS[result]
    words = request.module.loaded_as
    if not report or str(report) == "-" or len(words) not in (1, 3) or "--" in words:  # "--" marks a script
        return {}
    dump, choice = Path(words[0]), words[2] if words[1:] else None
    if not (digest := _digest(dump, choice)):
        return {}
    path = os.path.relpath(os.path.realpath(dump), _folder_of(report))
    return {"input": {"options": _stored_options(request), "path": path, "module": choice, "sha256": digest}}


@dataclass(frozen=True)
class Baseline:
    step_seconds: float
    peak_hbm_bytes: float
    warnings: tuple[str, ...]

    @classmethod
    def read(cls, path: Path, result: Estimate) -> Baseline:
        """`path` is a report or a dump, which `result` is to be compared with."""
        request, now = REQUESTS[result], result.to_dict()
        warnings: list[str] = []
        if isinstance(stored := _read(path), Module):
            options = options_for_side(cast(ModelOptions, dict(request.options)), stored, request.module)
            report = estimate(stored, as_is=request.as_is, **options).to_dict()
            _check_machine(report, now, path)
        else:
            _check_machine(stored, now, path)
            report, warnings = _estimated_again(stored, path, request)
        changed = _other_options(stored, request) if isinstance(stored, dict) else []
        if changed := changed + [key for key in _SETTINGS if report.get(key, now[key]) != now[key]]:
            warnings.append(f"the baseline differs in {', '.join(changed)}, which counts in the comparison")
        return cls(report["step_seconds"], report["peak_hbm_bytes"], tuple(warnings))


def _read(path: Path) -> dict[str, Any] | Module:
    if not os.path.exists(path):  # noqa: PTH110 (Path.exists raises on a path that is too long)
        raise HloError("there is no such baseline", source=str(path), hint=_WHAT_IT_TAKES)
    if path.is_dir() or not (data := raw.read_bytes(path)).lstrip().startswith(b"{"):
        return load(path) if path.is_dir() or path.is_file() else parse(data)
    with suppress(ValueError, KeyError, TypeError, RecursionError):
        report: dict[str, Any] = json.loads(data)
        has_figures = all(0 <= report[key] < math.inf for key in ("step_seconds", "peak_hbm_bytes"))
        has_options = "input" not in report or isinstance(report["input"]["options"], dict)
        if report["schema"] == SCHEMA and has_figures and has_options and report.keys() >= set(_MACHINE):
            return report
    raise HloError("this is not a report that can be a baseline", source=str(path), hint=_WHAT_IT_TAKES)


def _check_machine(report: Mapping[str, Any], now: Mapping[str, Any], path: Path) -> None:
    if any(report[key] != now[key] for key in _MACHINE):
        words = "{chip} {topology} (slices: {slices}, devices: {devices})"
        raise HloError(
            f"the baseline is for {words.format_map(report)}, but this step is for {words.format_map(now)}",
            source=str(path),
            hint="Give the same chip and topology, or store a new baseline. `hlotool diff` takes any two.",
        )


def _estimated_again(
    report: dict[str, Any], path: Path, request: Request
) -> tuple[dict[str, Any], list[str]]:
    """On today's description of the chip, and with the report's other options."""
    try:
        record = report.get("input", {})
        if (module := _stored_module(record, path)) is None:
            why = (
                f"its dump {record['path']} is gone or has changed"
                if "path" in record
                else "it names no dump"
            )
            return report, [
                f"the figures in {path} are taken as stored, since {why}. They can't be trusted if another "
                "version of hlotool made them: give the old dump as the baseline, or use --format baseline"
            ]
        machine = {"chip": request.chip, "topology": report["topology"], "slices": report["slices"]}
        return estimate(module, **record["options"], **machine).to_dict(), []
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise HloError(
            f"the baseline can't be estimated again: {error}", source=str(path), hint="Store it anew."
        ) from error


def _other_options(report: Mapping[str, Any], request: Request) -> list[str]:
    """Without the settings, which a report shows as they took effect, wherever they came from."""
    now = _stored_options(request)
    before = report.get("input", {}).get("options", now)
    names = (before.keys() | now.keys()) - {"vmem_limit", *_SETTINGS}
    return sorted(name for name in names if before.get(name) != now.get(name))


def _stored_module(record: Mapping[str, Any], report: Path) -> Module | None:
    """A file counts only if it is unchanged: a step compared with itself would always pass."""
    if "hlo_xz" in record:
        return parse(base64.b64decode(record["hlo_xz"]))
    if "path" not in record:
        return None
    folder, path = _folder_of(report), Path(record["path"])
    for place in dict.fromkeys((folder / path, folder / path.name, Path.cwd() / path.name)):
        if _digest(place, record["module"]) == record["sha256"]:
            return load(place, module=record["module"])
    return None


def _folder_of(report: Path) -> Path:
    return Path(os.path.realpath(report)).parent


def _digest(path: Path, choice: str | None) -> str | None:
    """None for a pipe too, which can't be read twice."""
    with suppress(HloError, OSError):
        if path.is_dir():
            return hashlib.sha256(read_path(path, choice).text.encode("utf-8", "replace")).hexdigest()
        if path.is_file():
            return hashlib.sha256(raw.read_bytes(path.absolute())).hexdigest()
    return None


def _stored_options(request: Request) -> dict[str, Any]:
    """As JSON has them. The report's own keys give the machine."""
    defaults = {name: option.default for name, option in options_of(ModelOptions).items()} | {"as_is": False}
    given = {k: v for k, v in request.options.items() if k not in _MACHINE} | {"as_is": request.as_is}
    text = json.dumps(given, default=lambda v: dict(v) if isinstance(v, Mapping) else np.asarray(v).tolist())
    return {name: value for name, value in json.loads(text).items() if value not in (defaults[name], {})}
