"""Reads the body of a Pallas kernel. Needs jaxlib, but never imports jax."""

from __future__ import annotations

from functools import lru_cache

from hlotool.hlo.errors import HloError
from hlotool.hlo.kernel import Kernel
from hlotool.xla.kernels.decoder import DECODER, UndecodableError
from hlotool.xla.kernels.mosaic import describe
from hlotool.xla.kernels.syntax import parse_operations

__all__ = ["read_kernel", "warm_up"]


def read_kernel(body_base64: str) -> Kernel:
    """Describes a `tpu_custom_call`'s `custom_call_config.body`. Raises HloError if it can't be read."""
    kernel = _read(body_base64)
    if isinstance(kernel, str):
        raise HloError(
            f"the kernel's body can't be read: {kernel}",
            hint="If the dump is intact, install a jaxlib at least as new as the one that made it.",
        )
    return kernel


def warm_up() -> None:
    """Starts loading jaxlib in the background, so that the first `read_kernel` needn't wait for it."""
    DECODER.start()


@lru_cache(maxsize=256)
def _read(body: str) -> Kernel | str:
    """Failures are returned, so that they are cached too: a step calls the same kernel many times."""
    try:
        return describe(parse_operations(DECODER.decode(body)))
    except UndecodableError as error:
        return str(error)
    except (LookupError, ValueError, TypeError, RecursionError):
        return "it is MLIR, but not a Mosaic kernel of a known form"
