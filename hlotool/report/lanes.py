"""What the page and the trace call each lane of a timeline."""

LANE_TITLES = {
    "control": "Loops and calls",
    "tensorcore": "TensorCore",
    "wait": "Exposed waits",
    "ici": "ICI",
    "dcn": "DCN",
    "sparsecore": "SparseCore",
    "dma": "Prefetches",
    "pcie": "Host (PCIe)",
}
