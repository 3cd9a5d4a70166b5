"""Three passes written on `hlotool.rewrite`.

hlotool opt step.hlo --passes samples/kit_passes.py:combine_all_reduces --verify
"""

import math

from hlotool import rewrite
from hlotool.rewrite import Builder, Loop, Pattern, attributes, independent_sets


def merge_dots(module, context):
    """dot(x, a), dot(x, b) -> slices of dot(x, concatenate(a, b))."""

    def kind(dot):
        (x, w), settings = dot.operands, (dot.attr("operand_precision"), dot.attr("algorithm"))
        return x, dot.ints("lhs_contracting_dims"), w.shape.dtype, dot.shape.dtype, settings

    unbatched = Pattern("dot", "x", "w", lhs_batch_dims=[])
    for dots in independent_sets((m.root for m in unbatched.find(module)), kind):
        b, flat, start = Builder(dots[0].computation, like=dots[0]), [], 0
        for dot in dots:
            dims, n = attributes.dot_dimensions(dot), len(dot.ints("rhs_contracting_dims"))
            w = b.op("transpose", dot.operands[1], dimensions=dims.rhs_contracting + dims.rhs_free)
            flat.append(b.reshape(w, [*w.shape.dims[:n], math.prod(w.shape.dims[n:])]))
        both = b.op("concatenate", *flat, dimensions=[n])
        merged = b.dot(dot.operands[0], both, (dims.lhs_contracting, range(n)), like=dot)
        for dot, w in zip(dots, flat, strict=True):
            part = b.slice(merged, merged.shape.rank - 1, start, start := start + w.shape.dims[-1])
            b.computation.replace(dot, b.reshape(part, dot.shape.dims))
        context.changed(merged, f"{len(dots)} matmuls became one")


def combine_all_reduces(module, context, *, limit=1 << 20):
    """Small independent all-reduces over the same devices become one tuple all-reduce."""
    for computation in rewrite.computations_free_to_change(module):
        small = [total for total in computation.find("all-reduce") if total.shape.size_bytes <= limit]
        for totals in independent_sets(small, rewrite.combining_key):
            context.changed(rewrite.combine(totals), f"{len(totals)} all-reduces became one")


def hoist_all_gathers(module, context):
    """An all-gather of a value that a loop never changes runs once, before the loop."""
    for loop in Loop.all_in(module):
        for hoisted in loop.hoist(loop.body.find("all-gather"), context).values():
            context.changed(hoisted, "left its loop")
