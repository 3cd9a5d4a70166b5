"""Bytes from a file or standard input: unpacked, within limits, and decoded if they are text."""

from __future__ import annotations

import bz2
import gzip
import io
import json
import lzma
import os
import re
import stat
import sys
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from hlotool.hlo.errors import HloError

MAX_BYTES = 1 << 30
# Real dumps shrink up to about 40 times. Past this size, what shrank more is not unpacked further.
MAX_EXPANSION = 500
EXPANSION_GRACE_BYTES = 64 << 20
MAX_COMPRESSION_LAYERS = 3

STDIN = "<stdin>"
MLIR_BYTECODE = b"ML\xefR"
FORMS_HINT = (
    "Give HLO text, an HLO proto, StableHLO, a profile or an --xla_dump_to folder. "
    "In JAX, jitted.lower(*args).compile().as_text() is the text."
)

_HEAD_BYTES = 4096
_CHUNK_BYTES = 4 << 20

_DECOMPRESSORS: dict[bytes, tuple[str, Callable[[IO[bytes]], Any]]] = {
    b"\x1f\x8b": ("gzip", gzip.open),
    b"\xfd7zXZ\0": ("xz", lzma.open),
    b"BZh": ("bzip2", bz2.open),
}

_COPY = "Copy or download it again."
_UNPACK = "Unpack it, and give the file or folder that comes out."
# Offset, signature, what it is, what to do.
_FOREIGN_FORMATS = [
    (0, b"PK\x03\x04", "a zip archive", _UNPACK),
    (257, b"ustar", "a tar archive", _UNPACK),
    (
        0,
        b"\x28\xb5\x2f\xfd",
        "compressed with zstd",
        "Unpack it on the way in: zstd -dc FILE | hlotool ... -",
    ),
    (0, b"\x83\xaf\x70\xd1\x0d\x88\x4a\x3f", "a Riegeli file", "Dump again with --xla_dump_hlo_as_text."),
]

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0e-\x19\x1c-\x1f]")


def source_name(path: str | os.PathLike[str]) -> str:
    return STDIN if path == "-" else os.fspath(path)


def read_bytes(path: str | os.PathLike[str]) -> bytes:
    """The unpacked content of a file, or of standard input for "-"."""
    source = source_name(path)
    try:
        if path == "-":
            return unpack(_read_stdin(), source)
        with Path(path).open("rb", buffering=0) as file:
            return unpack(_read_file(file, source), source)
    except FileNotFoundError as error:
        raise HloError("no such file or folder", source=source, hint="Check the path.") from error
    except OSError as error:
        hint = "Give a file that you have permission to read."
        raise HloError(f"can't read it: {error.strerror or error}", source=source, hint=hint) from error


def unpack(data: bytes, source: str | None) -> bytes:
    """Undo any compression, and refuse what can't hold a module."""
    for _ in range(MAX_COMPRESSION_LAYERS + 1):
        _refuse_foreign(data[:_HEAD_BYTES], source)
        if not (decompressor := _decompressor(data)):
            return data
        data = _decompress(data, *decompressor, source)
    raise HloError(f"compressed more than {MAX_COMPRESSION_LAYERS} times over", source=source, hint=_UNPACK)


def peek(path: Path) -> bytes:
    """The first unpacked bytes of a file, or none if it can't be read."""
    try:
        with path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
            file.seek(0)
            decompressor = _decompressor(head)
            return bytes(decompressor[1](file).read(_HEAD_BYTES)) if decompressor else head
    except (OSError, EOFError, zlib.error, lzma.LZMAError):
        return b""


def is_binary(data: bytes) -> bool:
    head = data[:_HEAD_BYTES].decode(json.detect_encoding(data), "replace")
    # Logs hold the odd backspace or bell, and copies are sometimes padded with zeros.
    body = head.rstrip("\0") or head
    return data.startswith(MLIR_BYTECODE) or len(_CONTROL_CHARACTERS.findall(body)) * 100 > len(body)


def decode(data: bytes, source: str | None) -> str:
    try:
        # A file name in some other encoding shouldn't cost the user the dump, nor be lost from it.
        return data.decode(json.detect_encoding(data), "surrogateescape")
    except UnicodeDecodeError as error:
        raise HloError(f"the text is cut short or damaged: {error}", source=source, hint=_COPY) from error


def refuse_oversize(size: int, source: str | None) -> None:
    if size > MAX_BYTES:
        raise HloError(
            f"larger than the limit of {MAX_BYTES >> 20:,} MiB, unpacked",
            source=source,
            hint="Give one module a file, dumped without xla_dump_large_constants, or a shorter profile.",
        )


def _decompressor(head: bytes) -> tuple[str, Callable[[IO[bytes]], Any]] | None:
    return next((entry for magic, entry in _DECOMPRESSORS.items() if head.startswith(magic)), None)


def _refuse_foreign(head: bytes, source: str | None) -> None:
    """Judge by the first bytes, so that a large file of something else is never read whole."""
    # Every proto that we read opens with its field 1, whose tag is the byte of a newline.
    if _decompressor(head) or not is_binary(head) or head.startswith((b"\n", MLIR_BYTECODE)):
        return
    for offset, signature, kind, hint in _FOREIGN_FORMATS:
        if head.startswith(signature, offset):
            raise HloError(f"this is {kind}, which hlotool doesn't read", source=source, hint=hint)
    raise HloError("this is binary data, not HLO", source=source, line=1, column=1, hint=FORMS_HINT)


def _read_stdin() -> bytes:
    if sys.stdin is None:
        raise HloError("standard input is closed", source=STDIN, hint="Pipe a dump in, or name a file.")
    if not hasattr(sys.stdin, "buffer"):  # as in a notebook
        return sys.stdin.read(MAX_BYTES).encode("utf-8", "surrogateescape")
    return _read_stream(sys.stdin.buffer, STDIN)


def _read_file(file: IO[bytes], source: str) -> bytes:
    status = os.fstat(file.fileno())
    if not stat.S_ISREG(status.st_mode):
        return _read_stream(file, source)
    start = file.tell()
    _refuse_foreign(file.read(_HEAD_BYTES), source)
    refuse_oversize(status.st_size, source)
    file.seek(start)
    return file.read()


def _read_stream(stream: IO[bytes], source: str | None, packed: IO[bytes] | None = None) -> bytes:
    whole = io.BytesIO()
    chunk = stream.read(_HEAD_BYTES)
    _refuse_foreign(chunk, source)
    while chunk:
        size = whole.tell() + len(chunk)
        refuse_oversize(size, source)
        if packed and size > max(EXPANSION_GRACE_BYTES, packed.tell() * MAX_EXPANSION):
            raise HloError(
                f"unpacks to over {MAX_EXPANSION} times its size, which is past the limit",
                source=source,
                hint="If it really is a dump, unpack it yourself and give the result.",
            )
        whole.write(chunk)
        chunk = stream.read(_CHUNK_BYTES)
    return whole.getvalue()


def _decompress(data: bytes, kind: str, opener: Callable[[IO[bytes]], Any], source: str | None) -> bytes:
    packed = io.BytesIO(data)
    try:
        with opener(packed) as stream:
            return _read_stream(stream, source, packed)
    except EOFError as error:
        raise HloError(f"the {kind} data is cut short", source=source, hint=_COPY) from error
    except (OSError, zlib.error, lzma.LZMAError) as error:
        raise HloError(f"the {kind} data is damaged: {error}", source=source, hint=_COPY) from error
