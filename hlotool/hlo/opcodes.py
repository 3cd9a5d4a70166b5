"""The table of opcodes, and the families that follow from it. Ask these instead of listing opcodes.

An opcode with no row is still read, kept and printed. It is in no family, and may have any effect.
"""

from __future__ import annotations

from typing import NamedTuple

# Opcode; how many operands (+ for "or more"); traits, each explained at its family below; and after
# a colon its own attributes. A line that is indented goes on with the row above.
_TABLE = """
abs                       1  elementwise
acos                      1  elementwise transcendental
acosh                     1  elementwise transcendental
add                       2  elementwise commutative
add-dependency            2  free
after-all                 0+ free
all-gather                1+ collective global-ids same-for-group: dimensions
all-reduce                1+ collective global-ids same-for-group reduces: to_apply mode
all-to-all                1+ collective: dimensions
and                       2  elementwise commutative
asin                      1  elementwise transcendental
asinh                     1  elementwise transcendental
async                     0+ wraps: calls
atan2                     2  elementwise transcendental
atanh                     1  elementwise transcendental
batch-norm-grad           5  : epsilon feature_index
batch-norm-inference      5  : epsilon feature_index
batch-norm-training       3  : epsilon feature_index
bitcast                   1  free moves rearranges
bitcast-convert           1
broadcast                 1  moves: dimensions
call                      0+ control wraps: to_apply is_composite output_to_operand_aliasing
cbrt                      1  elementwise transcendental
ceil                      1  elementwise
cholesky                  1  : lower
clamp                     3  elementwise
collective-broadcast      1+ collective same-for-group: has_dynamic_root
collective-permute        1+ collective: source_target_pairs slice_sizes
collective-reduce         1+ collective global-ids reduces: to_apply has_dynamic_root
compare                   2  elementwise: direction type order
complex                   2  elementwise
concatenate               1+ moves: dimensions
conditional               2+ control: true_computation false_computation branch_computations
constant                  0  free
convert                   1  elementwise
convolution               2+ matmul: window dim_labels feature_group_count batch_group_count convolution_kind
copy                      1  elementwise moves rearranges: cross_program_prefetch_index
cosh                      1  elementwise transcendental
cosine                    1  elementwise transcendental
count-leading-zeros       1  elementwise
custom-call               0+ : custom_call_target custom_call_has_side_effect called_computations to_apply
    api_version schedule literal operand_layout_constraints output_to_operand_aliasing operand_precision
    window dim_labels feature_group_count batch_group_count padding_type
divide                    2  elementwise
domain                    1  free: domain
dot                       2+ matmul
dot-general               2+ matmul
dynamic-reshape           1+
dynamic-slice             1+ moves slices: dynamic_slice_sizes
dynamic-update-slice      2+ moves updates
erf                       1  elementwise transcendental
exp2                      1  elementwise transcendental
exponential               1  elementwise transcendental
exponential-minus-one     1  elementwise transcendental
fft                       1  : fft_type fft_length
floor                     1  elementwise
fma                       3  elementwise
fusion                    0+ wraps: calls kind output_to_operand_aliasing
gather                    2  moves slices: offset_dims collapsed_slice_dims start_index_map index_vector_dim
    slice_sizes indices_are_sorted operand_batching_dims start_indices_batching_dims
get-dimension-size        1  free: dimensions
get-tuple-element         1  free: index
imag                      1  elementwise
infeed                    0+ effect: infeed_config
iota                      0  : iota_dimension
is-finite                 1  elementwise
log                       1  elementwise transcendental
log-plus-one              1  elementwise transcendental
log2                      1  elementwise transcendental
logistic                  1  elementwise transcendental
map                       1+ : to_apply dimensions
maximum                   2  elementwise commutative
minimum                   2  elementwise commutative
mulhi                     2  elementwise commutative
multiply                  2  elementwise commutative
negate                    1  elementwise
not                       1  elementwise
opt-barrier               1  free
or                        2  elementwise commutative
outfeed                   1+ effect: outfeed_config outfeed_shape
pad                       2  moves: padding
parameter                 0  free
partition-id              0  free device-id
popcnt                    1  elementwise
power                     2  elementwise transcendental
ragged-all-to-all         6  collective: dimensions
ragged-dot                3  matmul: lhs_ragged_dims rhs_group_dims
real                      1  elementwise
recv                      0+ effect point-to-point: channel_id is_host_transfer
reduce                    2+ reduces: to_apply dimensions
reduce-precision          1  elementwise: exponent_bits mantissa_bits
reduce-scatter            1+ collective global-ids reduces: to_apply dimensions mode
reduce-window             2+ reduces: to_apply window
remainder                 2  elementwise
replica-id                0  free device-id
reshape                   1  moves rearranges: inferred_dimension
reverse                   1  moves: dimensions
rng                       0+ effect random: distribution
rng-bit-generator         1  : algorithm
rng-get-and-update-state  0  effect random: delta
round-nearest-afz         1  elementwise
round-nearest-even        1  elementwise
rsqrt                     1  elementwise transcendental
scaled-dot                4  matmul
scan                      1+ : to_apply dimensions num_carries is_reverse is_associative
scatter                   3+ updates: to_apply update_window_dims inserted_window_dims index_vector_dim
    scatter_dims_to_operand_dims indices_are_sorted unique_indices input_batching_dims
    scatter_indices_batching_dims
select                    3  elementwise
select-and-scatter        3  : select scatter window
send                      1+ effect point-to-point: channel_id is_host_transfer
set-dimension-size        2  free: dimensions
shift-left                2  elementwise
shift-right-arithmetic    2  elementwise
shift-right-logical       2  elementwise
shuffle                   1  moves: mode dimensions shifts
sign                      1  elementwise
sine                      1  elementwise transcendental
sinh                      1  elementwise transcendental
slice                     1  moves slices: slice
sort                      1+ : to_apply dimensions is_stable
sqrt                      1  elementwise transcendental
stochastic-convert        2  elementwise
subtract                  2  elementwise
tan                       1  elementwise transcendental
tanh                      1  elementwise transcendental
topk                      1  : k largest is_stable
transpose                 1  moves rearranges: dimensions
triangular-solve          2  : left_side lower unit_diagonal transpose_a
tuple                     0+ free
while                     1  control: condition body
xor                       2  elementwise commutative
"""

_ATTRIBUTES_OF_ALL = (
    "backend_config frontend_attributes metadata origin parameter_replication sharding statistics"
)
_ATTRIBUTES_OF_TRAIT = {
    "collective": "channel_id replica_groups constrain_layout",
    "global-ids": "use_global_device_ids",
    "matmul": """lhs_batch_dims rhs_batch_dims lhs_contracting_dims rhs_contracting_dims operand_precision
        algorithm sparsity_config block_scaling_config""",
    "transcendental": "result_accuracy",
}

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


class Row(NamedTuple):
    operands: int
    takes_more: bool
    traits: frozenset[str]
    attributes: frozenset[str]


def _read_row(line: str) -> tuple[str, Row]:
    head, _, own = line.partition(":")
    opcode, operands, *traits = head.split()
    attributes = " ".join([own, _ATTRIBUTES_OF_ALL, *(_ATTRIBUTES_OF_TRAIT.get(t, "") for t in traits)])
    return opcode, Row(int(operands[0]), "+" in operands, frozenset(traits), frozenset(attributes.split()))


ROWS = dict(map(_read_row, _TABLE.strip().replace("\n ", " ").splitlines()))


def _having(trait: str) -> frozenset[str]:
    return frozenset(opcode for opcode, row in ROWS.items() if trait in row.traits)


ELEMENTWISE = _having("elementwise")
TRANSCENDENTAL = _having("transcendental")
COMMUTATIVE = _having("commutative")
MATMUL = _having("matmul")
REDUCES = _having("reduces")  # folds elements together with `to_apply`
FREE = _having("free")  # does no work at run time
MOVES = _having("moves")  # each element of the result is an element of an operand
REARRANGES = _having("rearranges")  # the result holds each element of its operand once
SLICES = _having("slices")  # reads a part of its first operand
UPDATES = _having("updates")  # its first operand, with a part written anew
COLLECTIVE = _having("collective")
HAS_GLOBAL_IDS = _having("global-ids")  # a collective that takes `use_global_device_ids`
SAME_FOR_GROUP = _having("same-for-group")  # a collective that gives a whole group one result
POINT_TO_POINT = _having("point-to-point")
DEVICE_ID = _having("device-id")
RANDOM = _having("random")  # draws from a hidden state
CONTROL_FLOW = _having("control")
WRAPS = _having("wraps")  # runs one computation, once, on its operands
SIDE_EFFECTING = _having("effect") | {f"{opcode}-done" for opcode in POINT_TO_POINT}
# Their attributes needn't be searched for the name of a computation.
NEVER_CALLS = frozenset(
    [opcode for opcode, row in ROWS.items() if row.attributes.isdisjoint(CALLEE_ATTRIBUTES)]
    + ["copy-start", "copy-done"]
)


def is_async_start(opcode: str) -> bool:
    return opcode.endswith("-start") or opcode in POINT_TO_POINT


def is_async_done(opcode: str) -> bool:
    return opcode.endswith("-done")


def is_async_update(opcode: str) -> bool:
    return opcode.endswith("-update")


def synchronous(opcode: str) -> str:
    """`all-gather` for `all-gather-start`, `-update` and `-done`; any other opcode as it is."""
    stem, _, last = opcode.rpartition("-")
    return stem if last in ("start", "update", "done") else opcode
