"""What one run of one instruction costs."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Tiles:
    """The block of a matmul that is in VMEM at once, and how many such steps it takes."""

    m: int
    n: int
    k: int
    steps: int
    vmem_bytes: int
    from_compiler: bool = False


@dataclass(frozen=True, slots=True)
class Transfer:
    """Work that runs beside the TensorCore, or that it waits for."""

    kind: str
    """A collective's opcode, or "copy", "gather" and so on."""
    resource: str
    """One of "ici", "dcn", "pcie", "dma" or "sparsecore"."""
    seconds: float
    """With nothing else in flight."""
    size_bytes: float = 0
    hbm_bytes: float = 0
    links: int = 0
    """A bit for each link direction that it occupies."""
    driver: str = "dma"
    """One of "dma", "sparsecore", "coprocessor", or the TensorCore: "blocking" or "fused"."""
    sparsecores: int = 0
    group_size: int = 1
    lead_seconds: float = 0
    """The first part, for which the TensorCore stays with it."""

    @property
    def is_network(self) -> bool:
        return self.resource in ("ici", "dcn")


@dataclass(frozen=True, slots=True)
class OpCost:
    seconds: float = 0.0
    """For how long it keeps `resource` busy: the TensorCore's time, or else that of its transfer."""
    resource: str = ""
    """What limits it: "mxu", "vpu", "hbm", or its transfer's resource. Empty if it is free."""
    matmul_flops: float = 0
    vector_flops: float = 0
    hbm_bytes: float = 0
    vmem_bytes: int = 0
    """The least scoped VMEM that it can run in."""
    tiles: Tiles | None = None

    mxu_seconds: float = 0.0
    vpu_seconds: float = 0.0
    hbm_seconds: float = 0.0
    is_kernel: bool = False
    imbalance: float = 1.0
    """A kernel's FLOPs on the busiest device, which is the one timed, over the mean."""
    unmasked: float = 1.0
    """The share of an attention kernel's FLOPs that are for scores which its mask keeps."""

    transfer: Transfer | None = None
    phase: str = ""
    """The "start", "step" or "done" of an asynchronous transfer. Otherwise any transfer blocks.

    A prefetch across programs is "ahead": each step makes it for the next, so nothing waits for it.
    """
    chain: Hashable = None
    """What ties the parts of a transfer together, where the done doesn't read the start itself."""

    assumptions: tuple[str, ...] = ()
    unmodelled: str | None = None

    @property
    def core_seconds(self) -> float:
        """The TensorCore's own work, without any transfer."""
        return self.seconds if self.resource in ("mxu", "vpu", "hbm") else 0.0

    @staticmethod
    def of_transfer(transfer: Transfer, phase: str = "", chain: Hashable = None) -> OpCost:
        return OpCost(
            transfer.seconds,
            transfer.resource,
            hbm_bytes=transfer.hbm_bytes,
            transfer=transfer,
            phase=phase,
            chain=chain,
        )


FREE = OpCost()
