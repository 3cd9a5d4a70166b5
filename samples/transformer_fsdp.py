"""The transformer under FSDP: each layer gathers its weights and reduce-scatters their gradients."""

from common import line_of, main
from transformer_model import SIZES, build_step


def build(size="small", devices=None):
    return build_step(SIZES[size], line_of(devices, "fsdp"), {"batch": "fsdp", "width": "fsdp"})


if __name__ == "__main__":
    main(build)
