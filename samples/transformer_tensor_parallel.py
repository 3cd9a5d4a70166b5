"""The transformer under tensor parallelism: heads and hidden units are split, activations all-reduced."""

from common import line_of, main
from transformer_model import SIZES, build_step


def build(size="small", devices=None):
    layout = dict.fromkeys(["heads", "hidden", "vocabulary"], "model")
    return build_step(SIZES[size], line_of(devices, "model"), layout)


if __name__ == "__main__":
    main(build)
