"""Where a command's words go: results to standard output or a file, all else to standard error."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import shutil
import sys
import uuid
from pathlib import Path
from typing import Any

import click

from hlotool.hlo.errors import HloError

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")

_WHERE_TO_WRITE = "Give -o a file in a folder that exists and that you can write to."


def _writable(_: click.Context, __: click.Parameter, output: Path | None) -> Path | None:
    """A mistyped folder is refused now, not after minutes of compiling."""
    if output is None or str(output) == "-":
        return output
    with contextlib.suppress(OSError):  # writing will say what else is wrong
        if output.is_dir() or not output.parent.is_dir():
            cause = os.strerror(errno.EISDIR if output.is_dir() else errno.ENOENT)
            raise HloError(f"can't write the result: {cause}", source=str(output), hint=_WHERE_TO_WRITE)
    return output


output_option = click.option(
    "-o",
    "--output",
    type=click.Path(path_type=Path),
    callback=_writable,
    help="Write to this file, not standard output.",
)


def keep_inputs(output: Path | None, *inputs: str | None) -> None:
    """For a command whose result is of another kind than its input, and so can't be meant to replace it."""
    for given in inputs:
        with contextlib.suppress(OSError):
            if (
                output
                and given
                and "-" not in (given, str(output))
                and output.is_file()
                and output.samefile(given)
            ):
                raise HloError(
                    "the result would replace the input", source=given, hint="Give -o another file."
                )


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
