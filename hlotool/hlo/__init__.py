"""HLO as a graph: text in, text out, shapes, loops and a verifier. Knows no TPU and no JAX."""

from hlotool.hlo.builder import Builder
from hlotool.hlo.computation import Computation
from hlotool.hlo.errors import HloError
from hlotool.hlo.instruction import Instruction
from hlotool.hlo.module import Module
from hlotool.hlo.parser import parse
from hlotool.hlo.shape import Layout, Shape
from hlotool.hlo.verifier import verify

__all__ = [
    "Builder",
    "Computation",
    "HloError",
    "Instruction",
    "Layout",
    "Module",
    "Shape",
    "parse",
    "verify",
]
