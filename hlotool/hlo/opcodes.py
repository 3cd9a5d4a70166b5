"""Families of opcodes. An opcode that is in none of them is still read, kept and printed."""

from __future__ import annotations


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


TRANSCENDENTAL = _names(
    """acos acosh asin asinh atan2 atanh cbrt cosh cosine erf exponential exponential-minus-one log
    log-plus-one logistic power rsqrt sine sinh sqrt tan tanh"""
)
BINARY = _names(
    """add and atan2 compare complex divide maximum minimum mulhi multiply or power remainder shift-left
    shift-right-arithmetic shift-right-logical stochastic-convert subtract xor"""
)
UNARY = (TRANSCENDENTAL - BINARY) | _names(
    """abs ceil convert copy count-leading-zeros floor imag is-finite negate not popcnt real
    reduce-precision round-nearest-afz round-nearest-even sign"""
)
TERNARY = _names("clamp select")
ELEMENTWISE = UNARY | BINARY | TERNARY

MATMUL = _names("dot convolution ragged-dot scaled-dot")

COLLECTIVE = _names(
    """all-gather all-reduce all-to-all collective-broadcast collective-permute ragged-all-to-all
    reduce-scatter"""
)

CONTROL_FLOW = _names("call conditional while")

SIDE_EFFECTING = _names("infeed outfeed recv recv-done rng rng-get-and-update-state send send-done")

CALLEE_ATTRIBUTES = (
    "calls",
    "to_apply",
    "condition",
    "body",
    "true_computation",
    "false_computation",
    "branch_computations",
    "called_computations",
    "select",
    "scatter",
)

# Common opcodes that never name a computation, so their attributes needn't be searched for one.
NEVER_CALLS = ELEMENTWISE | _names(
    """after-all all-gather bitcast bitcast-convert broadcast concatenate constant convolution copy-done
    copy-start dot dynamic-slice dynamic-update-slice gather get-tuple-element iota opt-barrier pad
    parameter partition-id replica-id reshape reverse slice transpose tuple"""
)


def is_async_start(opcode: str) -> bool:
    return opcode.endswith("-start") or opcode in ("send", "recv")


def is_async_done(opcode: str) -> bool:
    return opcode.endswith("-done")


def is_async_update(opcode: str) -> bool:
    return opcode.endswith("-update")


def synchronous(opcode: str) -> str:
    """`all-gather` for `all-gather-start`, `-update` and `-done`; any other opcode as it is."""
    stem, _, last = opcode.rpartition("-")
    return stem if last in ("start", "update", "done") else opcode
