"""Plain XLA attention, GLU, cross-entropy and norms against tokamax's device times. None is in any fit.

Each program is written here from the row's shapes, so it may differ in small ways from what was measured.
"""

import argparse
import csv
import json
import os
import statistics
from collections import defaultdict
from itertools import combinations
from pathlib import Path

from programs import Outcome, print_cases, print_summary

import hlotool
from hlotool.costmodel.confidence import difference_error

os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1")

import jax
import jax.numpy as jnp

_TYPES = {"bf16": "bfloat16", "f16": "float16", "f32": "float32", "i32": "int32", "bool": "bool"}


def attention(q, k, v, bias=None, mask=None, is_causal=False, **_):
    k, v = (jnp.repeat(x, q.shape[-2] // x.shape[-2], axis=-2) for x in (k, v))
    logits = jnp.einsum("...qhd,...khd->...hqk", q, k, preferred_element_type="float32") * q.shape[-1] ** -0.5
    logits = logits if bias is None else logits + bias
    if is_causal:
        mask = jnp.arange(q.shape[-3])[:, None] >= jnp.arange(k.shape[-3])
    logits = logits if mask is None else jnp.where(mask, logits, -1e30)
    return jnp.einsum("...hqk,...khd->...qhd", jax.nn.softmax(logits).astype(v.dtype), v)


def gated_linear_unit(x, weights, **_):
    both = jnp.einsum("...k,kgn->...gn", x, weights).reshape(*x.shape[:-1], -1)
    gate, value = jnp.split(both.astype("float32"), 2, axis=-1)
    return (jax.nn.silu(gate) * value).astype(x.dtype)


def cross_entropy(x, w, labels, **_):
    scores = jax.nn.log_softmax(x @ w)
    return -(jax.nn.one_hot(labels, w.shape[1], dtype=scores.dtype) * scores).sum(-1).mean()


def normalization(x, scale, offset, axis, **_):
    centred = x.astype("float32") - x.astype("float32").mean(axis, keepdims=True)
    unit = centred * jax.lax.rsqrt(jnp.square(centred).mean(axis, keepdims=True) + 1e-6)
    others = [d for d in range(x.ndim) if d != axis % x.ndim]
    return (unit * jnp.expand_dims(scale, others) + jnp.expand_dims(offset, others)).astype(x.dtype)


PROGRAMS = {
    "tokamax dot_product_attention": attention,
    "tokamax gated_linear_unit": gated_linear_unit,
    "tokamax linear_softmax_cross_entropy_loss": cross_entropy,
    "tokamax normalization": normalization,
}


def run(row):
    given = json.loads(row["shapes"])
    mask = given.pop("mask", {})
    given |= {"mask": mask.get("bool_mask"), "is_causal": mask.get("is_causal")}
    arrays = {
        name: jax.ShapeDtypeStruct(json.loads(f"[{dims}"), _TYPES[dtype])
        for name, text in given.items()
        for dtype, _, dims in [str(text).partition("[")]
        if dtype in _TYPES
    }
    program = PROGRAMS[row["kernel"]]
    lowered = jax.jit(lambda arrays: program(**given | arrays)).lower(arrays)
    name = " ".join(f"{array.dtype}{list(array.shape)}" for array in list(arrays.values())[-2:])
    case = row | {"name": name + " causal" * bool(given["is_causal"]), "grade": "A"}
    case["family"] = f"{program.__name__[:13]} {row['chip']}"
    return Outcome(case, hlotool.estimate(hlotool.parse(lowered.as_text(dialect="hlo")), chip=row["chip"]))


def print_differences(outcomes):
    """For shapes of one program on one chip that take within a factor of 1.5 of each other."""
    held, shares = [], []
    for a, b in combinations(outcomes, 2):
        first, second = a.estimate.step_seconds, b.estimate.step_seconds
        if a.case["family"] == b.case["family"] and 1 / 1.5 < first / second < 1.5:
            error = difference_error(a.estimate.errors, b.estimate.errors, first)
            held.append(abs(first - second - (a.measured - b.measured)) <= error)
            shares.append(error / first)
    if held:
        print(f"\n{sum(held)} of {len(held)} differences are within their error,", end=" ")
        print(f"which is {statistics.median(shares):.0%} of the time at the median.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shared", type=Path, help="the folder that holds data/")
    parser.add_argument("--most", type=int, default=20, metavar="N", help="rows of each program on each chip")
    arguments = parser.parse_args()
    groups = defaultdict(list)
    with (arguments.shared / "data/xla_op_times.csv").open(newline="") as file:
        for row in csv.DictReader(file):
            if row["kernel"] in PROGRAMS:
                groups[row["kernel"], row["chip"]].append(row)
    rows = [row for group in groups.values() for row in group[:: -(-len(group) // arguments.most)]]
    outcomes = print_cases(map(run, rows))
    print_summary(outcomes)
    print_differences(outcomes)


if __name__ == "__main__":
    main()
