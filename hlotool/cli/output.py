"""Where a command's words go: results to standard output or a file, all else to standard error."""

from __future__ import annotations

import contextlib
import errno
import functools
import io
import os
import re
import shutil
import sys
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from hlotool.cli.guard import keep_inputs
from hlotool.hlo.errors import HloError

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")

_WHERE_TO_WRITE = "Give -o a file in a folder that exists and that you can write to."


def _check_writable(output: Path | None) -> None:
    with contextlib.suppress(OSError):  # writing will say what else is wrong
        if output and str(output) != "-" and (output.is_dir() or not output.parent.is_dir()):
            cause = os.strerror(errno.EISDIR if output.is_dir() else errno.ENOENT)
            raise HloError(f"can't write the result: {cause}", source=str(output), hint=_WHERE_TO_WRITE)


def output_option(command: Callable[..., None]) -> Callable[..., None]:
    """Adds -o, and refuses a bad output of any option now, not after minutes of compiling."""

    @click.option(
        "-o", "--output", type=click.Path(path_type=Path), help="Write to this file, not standard output."
    )
    @functools.wraps(command)
    def checked(**parameters: Any) -> None:
        _check_writable(parameters["output"])
        keep_inputs(parameters, in_place=click.get_current_context().command.name == "opt")
        command(**parameters)

    return checked


class _LossyFile(io.FileIO):
    def write(self, data: Any) -> int:
        with contextlib.suppress(OSError):
            return super().write(data)
        return len(data)


def survive_closed_stderr() -> None:
    """Progress that nobody reads, ours or that of a user's pass, must not cost the result."""
    if sys.stderr is sys.__stderr__ and sys.stderr is not None:
        file = _LossyFile(sys.stderr.fileno(), "w", closefd=False)
        sys.stderr = io.TextIOWrapper(file, sys.stderr.encoding, "backslashreplace", write_through=True)


def say(message: str) -> None:
    """Tell the user something. It may quote a dump, so it can't carry terminal escapes."""
    click.echo(_CONTROL_CHARACTERS.sub("?", message), err=True)


def terminal_style(output: Path | None) -> dict[str, Any]:
    """The width and colour for a text report: the terminal's, or plain when it goes elsewhere."""
    if output is not None or sys.stdout is None or not sys.stdout.isatty():
        return {}
    return {"width": max(shutil.get_terminal_size().columns, 60), "colour": not os.environ.get("NO_COLOR")}


def write_result(text: str, output: Path | None) -> None:
    """Write a command's result. A file is replaced whole or left as it was."""
    data = text.encode("utf-8", "surrogateescape")
    if output is None or str(output) == "-":
        _write_to_stdout(data)
        return
    try:
        if output.exists() and not output.is_file():
            output.write_bytes(data)  # a pipe or a device must not be renamed over
        else:
            _replace_file(Path(os.path.realpath(output)), data)
    except OSError as error:
        raise HloError(
            f"can't write the result: {error.strerror}",
            source=str(output),
            hint=_WHERE_TO_WRITE,
        ) from error


def _write_to_stdout(data: bytes) -> None:
    if sys.stdout is None:
        raise HloError("can't write the result: standard output is closed", hint="Use -o FILE.")
    try:
        sys.stdout.flush()
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()
    except OSError as error:
        # Python flushes again on its way out, which must not fail a second time.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        # A reader such as `head` has all that it wants. The exit status is for checks.
        if not isinstance(error, BrokenPipeError):
            raise HloError(f"can't write the result: {error.strerror}", hint="Use -o FILE.") from error


def _replace_file(path: Path, data: bytes) -> None:
    draft = path.with_name(f".hlotool-{uuid.uuid4().hex}")
    try:
        with draft.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
