"""Keeps results on disk for other processes. It is only ever a shortcut, so no fault of it is an error.

Imports no JAX.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import sys
import tempfile
import zlib
from collections.abc import Callable
from pathlib import Path

_MOST_BYTES = 1 << 30
_SUFFIX = ".hlotool"
_LIBRARIES = ("jax", "jaxlib", "networkx", "numpy")


def remembered(compute: Callable[[], bytes], *key: str | bytes) -> bytes:
    """What `compute` gives. `key` must hold all that this depends on, except for code and versions."""
    folder = _folder()
    if folder is None:
        return compute()
    name = _digest(_code(), *key)
    path = folder / f"{name.hex()}{_SUFFIX}"
    if (value := _read(path, name)) is None:
        value = compute()
        with contextlib.suppress(OSError):
            _write(path, _digest(name, value) + zlib.compress(value, 1))
            _trim(folder)
    return value


def _folder() -> Path | None:
    if given := os.environ.get("HLOTOOL_JIT_CACHE"):
        return None if given.lower() in ("off", "0", "false") else Path(given)
    try:
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hlotool" / "jit"
    except RuntimeError:  # no home
        return None


def _digest(*parts: str | bytes) -> bytes:
    encoded = (part.encode(errors="surrogatepass") if isinstance(part, str) else part for part in parts)
    return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in encoded)).digest()


@functools.cache
def _code() -> bytes:
    """hlotool's own source, since an editable install changes under one version number."""
    files = sorted(path for path in Path(__file__).parents[2].rglob("*") if path.suffix in (".py", ".toml"))
    versions = (__import__(library).__version__ for library in _LIBRARIES)
    return _digest(sys.version, *versions, *(path.read_bytes() for path in files if path.is_file()))


def _read(path: Path, name: bytes) -> bytes | None:
    try:
        stored = path.read_bytes()
        value = zlib.decompress(stored[len(name) :])
    except (OSError, zlib.error):
        return None
    with contextlib.suppress(OSError):
        path.touch()  # so that it is trimmed last
    return value if stored.startswith(_digest(name, value)) else None


def _write(path: Path, data: bytes) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor, temporary = tempfile.mkstemp(_SUFFIX, dir=path.parent)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(data)
        Path(temporary).replace(path)
    finally:
        Path(temporary).unlink(missing_ok=True)


def _trim(folder: Path) -> None:
    files = {path: path.stat() for path in folder.glob(f"*{_SUFFIX}")}
    total = 0
    for path in sorted(files, key=lambda path: -files[path].st_mtime):
        total += files[path].st_size
        if total > _MOST_BYTES:
            path.unlink(missing_ok=True)
