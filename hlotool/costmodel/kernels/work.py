"""What one run of a kernel does, on any chip."""

from __future__ import annotations

from dataclasses import dataclass

from hlotool.hlo.kernel import Matmul, Work

KERNEL_TARGET = "tpu_custom_call"


@dataclass(frozen=True, slots=True)
class Steps:
    """Steps that are alike in what they do side by side."""

    count: float
    multiplies: bool
    traffic: float  # of each. The kernel's HBM bytes are shared out in proportion


@dataclass(frozen=True, slots=True)
class KernelWork:
    """`matmuls` is what the MXU is given. `matmul_flops` leaves out the rows and columns of those that only
    pad a grouped matmul's tiles. With `source == "cost_estimate"` there are FLOPs but no `matmuls`."""

    matmuls: tuple[Matmul, ...] = ()
    matmul_flops: float = 0
    vector_ops: float = 0  # loads, stores and broadcasts are free, and what repeats along an axis counts once
    transcendentals: float = 0
    cross_lane_elements: float = 0  # transposes, rolls, and a register's row for each reduction along lanes
    hbm_bytes: float = 0  # blocks and DMAs as stored, with re-reads. Operands in VMEM are left out
    remote_bytes: float = 0  # sent to other devices
    first_block_bytes: float = 0  # fetched before anything can be computed
    last_block_bytes: float = 0  # written after everything has been
    steps: float = 1  # of the grid, or of a pipeline that the kernel runs itself
    active_steps: float = 1  # those that multiply matrices; all of them in a kernel that never does
    parallel: bool = False  # two cores can share the grid
    vmem_bytes: int = 0
    core: str = "tensorcore"  # or "sparsecore"
    source: str = "body"  # or "cost_estimate", or "shapes" when only operands and results are counted
    assumptions: tuple[str, ...] = ()
    unmodelled: str | None = None  # why the figures are incomplete
    regions: tuple[tuple[Work, float], ...] = ()  # the work by stretch of code with no branch, with its runs
    step_kinds: tuple[Steps, ...] = ()
    dmas: float = 0  # that the kernel starts itself
    stalls: float = 0  # its waits for a DMA that it has only just started
    stalled_bytes: float = 0
    imbalance: float = 1.0  # this device's FLOPs over the mean of all
    unmasked: float = 1.0  # the share of `matmul_flops` that an attention mask keeps
