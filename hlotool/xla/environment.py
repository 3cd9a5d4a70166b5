"""Settings under which JAX and libtpu run on a machine that has no TPU.

Left to itself, libtpu asks a cloud metadata server which TPU it is on. hlotool must never cause that
request, so call `protect_process` before JAX starts a backend here, and give children `child_environment`.
"""

from __future__ import annotations

import importlib.util
import os
import sys
from pathlib import Path

from hlotool.hlo.errors import HloError

_NO_METADATA_REQUEST = {"TPU_SKIP_MDS_QUERY": "1", "JAX_PLATFORMS": "cpu"}

# What the metadata server would have told libtpu. The type needn't be the one compiled for.
_STAND_IN_HOST = {
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
}

_PCI_DEVICES = Path("/sys/bus/pci/devices")
_GOOGLE_PCI_VENDOR = "0x1ae0"
# Google's network and disk controllers have the same vendor as its TPUs, but these PCI classes.
_NOT_ACCELERATORS = ("0x00", "0x01", "0x02", "0x03", "0x06", "0x08", "0x0c")


def has_tpu() -> bool:
    """Whether a TPU is attached to this machine."""
    for device in _PCI_DEVICES.glob("*"):
        try:
            vendor, kind = ((device / name).read_text().strip() for name in ("vendor", "class"))
        except OSError:
            continue
        if vendor == _GOOGLE_PCI_VENDOR and not kind.startswith(_NOT_ACCELERATORS):
            return True
    return False


def has_libtpu() -> bool:
    """Whether the TPU compiler is installed. Doesn't load it."""
    return importlib.util.find_spec("libtpu") is not None or Path(os.getenv("TPU_LIBRARY_PATH", "")).is_file()


def require_libtpu(purpose: str) -> None:
    if not has_libtpu():
        raise HloError(
            f"{purpose} needs libtpu, the TPU compiler, which is not installed",
            hint="Install it with: pip install 'jax[tpu]'  (hlotool's [tpu] extra; Linux x86-64, no TPU "
            "needed). The lowered and partitioned stages work without it.",
        )


def protect_process() -> None:
    """Keep libtpu in this process off the network, whether or not JAX has been imported yet.

    On a real TPU, or without libtpu, nothing changes. Elsewhere the user's own choices are kept.
    """
    if not has_libtpu() or has_tpu():
        return
    for name, value in (_NO_METADATA_REQUEST | _STAND_IN_HOST).items():
        if not os.environ.get(name):
            os.environ[name] = value
    # JAX reads its variable on import, but libtpu reads its own only when a backend starts.
    jax = sys.modules.get("jax")
    if jax is not None and not jax.config.jax_platforms:
        jax.config.update("jax_platforms", os.environ["JAX_PLATFORMS"])


def child_environment(devices: int = 1) -> dict[str, str]:
    """The environment of a child that has `devices` CPU devices and may compile for any TPU.

    It never opens a real TPU, which its parent may be using. XLA_FLAGS and LIBTPU_INIT_ARGS pass through.
    """
    environment = {"TF_CPP_MIN_LOG_LEVEL": "1", "TPU_LOG_DIR": "disabled"} | dict(os.environ)
    environment |= _NO_METADATA_REQUEST | _STAND_IN_HOST
    environment["JAX_NUM_CPU_DEVICES"] = str(devices)
    # A cache hit would skip the compile, and with it the dumps that we came for.
    environment["JAX_ENABLE_COMPILATION_CACHE"] = "false"
    environment.pop("JAX_PLATFORM_NAME", None)
    return environment
