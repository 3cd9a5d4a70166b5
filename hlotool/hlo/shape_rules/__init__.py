"""One rule for each opcode: the shape that follows from its operands and attributes.

The parser uses the rules where a shape is left out, the builder for new instructions, and the
verifier to check those that are written. Where a result can't be inferred (a reshape's
dimensions), the rule checks the declared shape and returns it.
"""

from hlotool.hlo.shape_rules import calls, collectives, elementwise, movement, reductions  # noqa: F401 - they fill the table
from hlotool.hlo.shape_rules.table import UNKNOWN, check_shape, infer_shape

__all__ = ["UNKNOWN", "check_shape", "infer_shape"]
