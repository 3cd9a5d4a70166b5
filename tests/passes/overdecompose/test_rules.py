"""Each row of the rule table and each trap, on four devices with different data on each."""

import pytest

from hlotool.hlo import parse, verify
from hlotool.passes.overdecompose import OverDecompose
from hlotool.rewrite.base import PassContext

GROUPS = "replica_groups={{0,1,2,3}}, use_global_device_ids=true, channel_id=1"
MATMUL = "lhs_contracting_dims={1}, rhs_contracting_dims={0}"
OVER_BATCH = "lhs_contracting_dims={0}, rhs_contracting_dims={0}"
REDUCERS = "".join(
    f"{name} {{ a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = {root} }}\n"
    for name, root in {
        "sum": "f32[] add(a, b)",
        "product": "f32[] multiply(a, b)",
        "largest": "f32[] maximum(a, b)",
        "less": "pred[] compare(a, b), direction=LT",
        "at_least": "pred[] compare(a, b), direction=GE",
        "last": "f32[] copy(b)",
    }.items()
)
REDUCERS += """argmax {
  a = f32[] parameter(0)  i = s32[] parameter(1)  b = f32[] parameter(2)  j = s32[] parameter(3)
  first = pred[] compare(a, b), direction=GE
  ROOT best = (f32[], s32[]) tuple(f32[] select(first, a, b), s32[] select(first, i, j))
}
"""


def program(body):
    return parse(f"HloModule m, num_partitions=4\n{REDUCERS}ENTRY main {{\n{body}\n}}")


def layer(rest):
    """Two matmuls and an all-reduce that give `y`, with 12 rows of batch; then `rest`."""
    return program(f"""
        x = f32[12,5] parameter(0)
        up = f32[5,7] parameter(1)
        down = f32[7,5] parameter(2)
        h = f32[12,7] tanh(f32[12,7] dot(x, up), {MATMUL})
        partial = f32[12,5] dot(h, down), {MATMUL}
        y = f32[12,5] all-reduce(partial), {GROUPS}, to_apply=sum
        zero = f32[] constant(0)
        {rest}""")


def split(module, chunks):
    after, context = module.copy(), PassContext(None, force=True)
    OverDecompose(chunks=chunks).run(after, context)
    verify(after)
    return after, context


def count(module, opcode):
    return len(module.entry.find(opcode))


ROWS = """
    ids = s32[12,1] convert(f32[12,1] abs(f32[12,1] slice(y), slice={[0:12], [0:1]}))
    table = f32[6,5] parameter(3)"""
SCATTER = f"""{ROWS}
    ROOT r = f32[6,5] scatter(table, ids, y), update_window_dims={{1}}, inserted_window_dims={{0}},
        scatter_dims_to_operand_dims={{0}}, index_vector_dim=1"""
COLUMN = "column = s32[12,1] convert(f32[12,1] abs(f32[12,1] slice(y), slice={[0:12], [0:1]}))\n"

# What follows the layer, by the opcode that must then run once for each chunk.
STAYS_SPLIT = {
    "transpose": "ROOT r = f32[5,12] transpose(y), dimensions={1,0}",
    "multiply: a whole operand": "ROOT r = f32[12,5] multiply(y, f32[12,5] parameter(3))",
    "clamp: scalar bounds": "ROOT r = f32[12,5] clamp(zero, y, f32[] constant(1))",
    "broadcast": "ROOT r = f32[3,12,5] broadcast(y), dimensions={1,2}",
    "bitcast-convert": "ROOT r = f32[12,5] bitcast-convert(y)",
    "cosine: merged, as the major factor": "ROOT r = f32[60] cosine(f32[60] reshape(y))",
    "cosine: merged, as the minor factor": """t = f32[5,12] transpose(y), dimensions={1,0}
        ROOT r = f32[60] cosine(f32[60] reshape(t))""",
    "reduce: another dimension": "ROOT r = f32[12] reduce(y, zero), dimensions={1}, to_apply=sum",
    "reduce: a loss": "ROOT r = f32[] reduce(y, zero), dimensions={0,1}, to_apply=sum",
    "reduce: an initial value that must count once": """five = f32[] constant(5)
        ROOT r = f32[5] reduce(y, five), dimensions={0}, to_apply=sum""",
    "reduce: a product": "ROOT r = f32[5] reduce(y, f32[] constant(2)), dimensions={0}, to_apply=product",
    "reduce: a maximum": "ROOT r = f32[5] reduce(y, f32[] constant(1)), dimensions={0}, to_apply=largest",
    "reduce: argmax of each row": """i = s32[12,5] iota(), iota_dimension=1
        both = (f32[12], s32[12]) reduce(y, i, f32[] constant(-inf), s32[] constant(0)), dimensions={1},
            to_apply=argmax
        ROOT r = s32[12] get-tuple-element(both), index=1""",
    "subtract: batch statistics": """total = f32[5] reduce(y, zero), dimensions={0}, to_apply=sum
        mean = f32[5] divide(total, f32[5] broadcast(f32[] constant(12)), dimensions={})
        ROOT r = f32[12,5] subtract(y, f32[12,5] broadcast(mean), dimensions={1})""",
    "divide: softmax over the batch": """e = f32[12,5] exponential(f32[12,5] sine(y))
        total = f32[5] reduce(e, zero), dimensions={0}, to_apply=sum
        ROOT r = f32[12,5] divide(e, f32[12,5] broadcast(total), dimensions={1})""",
    "iota: along the batch": """i = s32[12,5] iota(), iota_dimension=0
        ROOT r = f32[12,5] multiply(y, f32[12,5] convert(i))""",
    "multiply: a float iota": "ROOT r = f32[12,5] multiply(y, f32[12,5] iota(), iota_dimension=0)",
    "gather": ROWS
    + """
        ROOT r = f32[12,5] gather(table, ids), offset_dims={1}, collapsed_slice_dims={0},
            start_index_map={0}, index_vector_dim=1, slice_sizes={1,5}""",
    "gather: within each row": COLUMN
    + """ROOT r = f32[12] gather(y, column), offset_dims={}, collapsed_slice_dims={1}, start_index_map={1},
            operand_batching_dims={0}, start_indices_batching_dims={0}, index_vector_dim=1,
            slice_sizes={1,1}""",
    "gather: whole columns": """ROOT r = f32[12,2] gather(y, s32[2,1] constant({{3},{1}})), offset_dims={0},
            collapsed_slice_dims={1}, start_index_map={1}, index_vector_dim=1, slice_sizes={12,1}""",
    "scatter: into a shared table": f"{SCATTER}, to_apply=sum",
    "scatter: within each row": COLUMN
    + """ROOT r = f32[12,5] scatter(y, column, f32[12] parameter(3)), update_window_dims={},
            inserted_window_dims={1}, scatter_dims_to_operand_dims={1}, input_batching_dims={0},
            scatter_indices_batching_dims={0}, index_vector_dim=1, to_apply=last""",
    "sort: each row": "ROOT r = f32[12,5] sort(y), dimensions={1}, to_apply=less",
    "topk": "ROOT r = (f32[12,2], s32[12,2]) topk(y), k=2, largest=true",
    "reduce-window": "ROOT r = f32[12,5] reduce-window(y, zero), window={size=1x5 pad=0_0x4_0}, to_apply=sum",
    "select-and-scatter": """ROOT r = f32[12,5] select-and-scatter(y, f32[12,2] parameter(3), zero),
            window={size=1x2 stride=1x2}, select=at_least, scatter=sum""",
    "pad": "ROOT r = f32[12,8] pad(y, zero), padding=0_0x1_2",
    "reverse": "ROOT r = f32[12,5] reverse(y), dimensions={1}",
    "cosine: a strided slice": "ROOT r = f32[12,2] cosine(f32[12,2] slice(y), slice={[0:12], [1:5:2]})",
    "dynamic-slice: an offset that is clamped": """two = s32[] constant(2)
        ROOT r = f32[12,2] dynamic-slice(y, two, two), dynamic_slice_sizes={12,2}""",
    "dynamic-update-slice": """two = s32[] constant(2)
        ROOT r = f32[12,7] dynamic-update-slice(h, y, two, two)""",
    "cosine: joined features": "ROOT r = f32[12,12] cosine(f32[12,12] concatenate(y, h), dimensions={1})",
    "all-gather: another dimension": f"ROOT r = f32[12,20] all-gather(y), dimensions={{1}}, {GROUPS}",
    "all-gather: along the batch": f"ROOT r = f32[48,5] all-gather(y), dimensions={{0}}, {GROUPS}",
    "collective-permute": """ROOT r = f32[12,5] collective-permute(y), channel_id=2,
            source_target_pairs={{0,1},{1,2},{2,3}}""",
    "all-to-all: of a tuple": """ROOT r = (f32[12,5], f32[12,5]) all-to-all(y, x), channel_id=2,
            replica_groups={{0,1},{2,3}}""",
}

# What follows the layer, by the opcode that must stay whole, and a part of the reason.
REJOINS = {
    "sort": ("ROOT r = f32[12,5] sort(y), dimensions={0}, to_apply=less", "sorts along the batch"),
    "reverse": ("ROOT r = f32[12,5] reverse(y), dimensions={0}", "reverses"),
    "pad": ("ROOT r = f32[13,5] pad(y, zero), padding=1_0x0_0", "pads the batch"),
    "reduce-window": (
        "ROOT r = f32[12,5] reduce-window(y, zero), window={size=12x1 pad=11_0x0_0}, to_apply=sum",
        "window runs along the batch",
    ),
    "dynamic-slice": (
        "two = s32[] constant(2)\nROOT r = f32[4,5] dynamic-slice(y, two, two), dynamic_slice_sizes={4,5}",
        "slices along the batch",
    ),
    "reshape": ("ROOT r = f32[5,12] reshape(y)", "spreads the chunks"),
    "reduce": (
        """i = s32[12,5] iota(), iota_dimension=0
        ROOT r = (f32[5], s32[5]) reduce(y, i, f32[] constant(-inf), s32[] constant(0)), dimensions={0},
            to_apply=argmax""",
        "can't be combined",
    ),
    "gather": (
        """ROOT r = f32[2,5] gather(y, s32[2,1] constant({{9},{1}})), offset_dims={1},
            collapsed_slice_dims={0}, start_index_map={0}, index_vector_dim=1, slice_sizes={1,5}""",
        "across the batch",
    ),
    "scatter": (f"{SCATTER}, to_apply=last", "order"),
    "map": ("ROOT r = f32[12,5] map(y, y), dimensions={0,1}, to_apply=sum", "no rule"),
}


@pytest.mark.parametrize("case", STAYS_SPLIT)
def test_runs_chunk_by_chunk(case, assert_same_mathematics):
    before = layer(STAYS_SPLIT[case])
    after, _ = split(before, 3)
    assert count(after, "all-reduce") == count(after, case.partition(":")[0]) == 3
    assert_same_mathematics(before, after)


@pytest.mark.parametrize("opcode", REJOINS)
def test_chunks_rejoin_first(opcode, assert_same_mathematics):
    rest, reason = REJOINS[opcode]
    before = layer(rest)
    after, context = split(before, 2)
    assert (count(after, "all-reduce"), count(after, opcode)) == (2, 1)
    assert any(remark.instruction == "r" and reason in remark.text for remark in context.refusals)
    assert_same_mathematics(before, after)


def test_chunks_may_differ_in_size(assert_same_mathematics):
    before = layer(STAYS_SPLIT["iota: along the batch"])
    after, _ = split(before, 5)
    assert [op.shape.dims[0] for op in after.find("all-reduce")] == [3, 2, 3, 2, 2]
    assert_same_mathematics(before, after)


@pytest.mark.parametrize(("chunks", "groups"), [(2, "{{0,1,2,3}}"), (4, "{{2,0,3,1}}")])
def test_rows_keep_their_order_through_a_gather_and_a_scatter_along_the_batch(
    chunks, groups, assert_same_mathematics
):
    groups = f"replica_groups={groups}, use_global_device_ids=true"
    before = program(f"""
        x = f32[24,5] all-gather(f32[6,5] parameter(0)), dimensions={{0}}, channel_id=1, {groups}
        h = f32[24,5] dot(x, f32[5,5] parameter(1)), {MATMUL}
        position = f32[24,5] convert(s32[24,5] iota(), iota_dimension=0)
        y = f32[6,5] reduce-scatter(f32[24,5] add(h, position)), dimensions={{0}}, channel_id=2, {groups},
            to_apply=sum
        ROOT r = (f32[6,5], f32[24,5]) tuple(y, h)""")
    after, _ = split(before, chunks)
    assert count(after, "all-gather") == count(after, "reduce-scatter") == count(after, "dot") == chunks
    assert_same_mathematics(before, after)


def test_an_all_to_all_along_the_batch_sends_each_device_its_own_rows(assert_same_results):
    before = program(f"""
        x = f32[16,5] all-to-all(f32[16,5] parameter(0)), dimensions={{0}}, channel_id=1,
            replica_groups={{{{0,1,2,3}}}}
        ROOT r = f32[16,5] dot(x, f32[5,5] parameter(1)), {MATMUL}""")
    after, _ = split(before, 2)
    assert [op.shape.dims for op in after.find("all-to-all")] == [(8, 5)] * 2
    assert_same_results(before, after)


def test_a_weight_is_gathered_once_and_its_gradient_reduced_once(assert_same_results):
    before = program(f"""
        x = f32[12,8] parameter(0)
        w = f32[8,8] all-gather(f32[2,8] parameter(1)), dimensions={{0}}, {GROUPS}
        h = f32[12,8] tanh(f32[12,8] dot(x, f32[8,8] negate(w)), {MATMUL})
        y = f32[12,8] dot(h, w), {MATMUL}
        dw = f32[8,8] dot(x, y), {OVER_BATCH}
        total = f32[8,8] all-reduce(dw), {GROUPS}, to_apply=sum
        ROOT r = f32[8,8] subtract(w, total)""")
    after, context = split(before, 4)
    assert [count(after, opcode) for opcode in ("dot", "all-gather", "all-reduce")] == [12, 1, 1]
    reasons = {remark.instruction: remark.text for remark in context.refusals}
    assert "one serves every chunk" in reasons["w"]
    assert "multiply its traffic" in reasons["total"]
    assert_same_results(before, after)


def test_a_narrow_weight_gradient_is_rounded_once(assert_same_results):
    before = layer(f"ROOT r = bf16[7,5] dot(bf16[12,7] convert(h), bf16[12,5] convert(y)), {OVER_BATCH}")
    after, _ = split(before, 2)
    assert after.entry.root.opcode == "convert"
    assert [op.shape.bare for op in after.entry.root.operands[0].operands] == ["f32[7,5]"] * 2
    assert_same_results(before, after)


@pytest.mark.parametrize(
    ("filters", "forward", "gradient"),
    [("3,2,4", "", ""), ("3,1,2", ", feature_group_count=2", ", batch_group_count=2")],
    ids=["dense", "depthwise"],
)
def test_a_filter_gradient_sums_over_the_batch(filters, forward, gradient, assert_same_results):
    features = filters[-1]
    before = program(f"""
        x = f32[6,5,2] parameter(0)
        h = f32[6,5,{features}] convolution(x, f32[{filters}] parameter(1)), window={{size=3 pad=1_1}},
            dim_labels=b0f_0io->b0f{forward}
        y = f32[6,5,{features}] all-reduce(h), {GROUPS}, to_apply=sum
        ROOT r = f32[{filters}] convolution(x, y), window={{size=5 pad=1_1}},
            dim_labels=f0b_i0o->0bf{gradient}""")
    after, _ = split(before, 3)
    assert (count(after, "convolution"), count(after, "all-reduce")) == (6, 3)
    assert_same_results(before, after)


def test_random_numbers_are_drawn_once_and_sliced(assert_same_results):
    before = layer("""
        drawn = (u64[2], u32[12,5]) rng-bit-generator(u64[2] constant({1, 2})), algorithm=rng_three_fry
        ROOT r = f32[12,5] multiply(y, f32[12,5] convert(u32[12,5] get-tuple-element(drawn), index=1))""")
    after, _ = split(before, 2)
    assert (count(after, "rng-bit-generator"), count(after, "multiply")) == (1, 2)
    assert_same_results(before, after)


def test_each_chunk_passes_a_recomputation_barrier_of_its_own(assert_same_results):
    before = layer(f"""
        fence = opt-barrier(tuple(up, y, partial, zero))
        weight = get-tuple-element(fence), index=0
        rows = get-tuple-element(fence), index=1
        inputs = get-tuple-element(fence), index=2
        again = dot(rows, weight), {MATMUL}
        ROOT r = tuple(again, add(inputs, rows))""")
    after, _ = split(before, 2)
    fences = [op for op in after.find("opt-barrier") if op.name.startswith("fence")]
    assert [op.shape.bare for op in fences] == [
        "(f32[6,5], f32[6,5], f32[5,7], f32[])",
        "(f32[6,5], f32[6,5])",
    ]
    assert count(after, "dot") == 6
    assert_same_results(before, after)


@pytest.mark.parametrize(
    "rest",
    [
        'ROOT r = f32[12,5] custom-call(y), custom_call_target="opaque"',
        "ROOT r = f32[12,5]{1,0:S(5)} copy(y)",
        "ROOT r = f32[12,5]{0,1} bitcast(y)",
        "ROOT r = f32[12,5] negate(y), control-predecessors={zero}",
    ],
)
def test_what_no_rule_covers_is_given_the_whole_value(rest):
    after, context = split(layer(rest), 2)
    assert after.entry.root.name == "r"
    assert after.entry.root.operands[0].opcode == "concatenate"
    assert "r" in [remark.instruction for remark in context.refusals]


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (f"ROOT r = f32[8,8] dot(f32[8,8] parameter(0), f32[8,8] parameter(1)), {MATMUL}", None),
        (
            f"ROOT r = f32[8,8] all-reduce(f32[8,8] parameter(0)), {GROUPS}, to_apply=sum",
            "no work",
        ),
        (
            f"ROOT r = f32[1] all-reduce(f32[1] sine(f32[1] parameter(0))), {GROUPS}, to_apply=sum",
            "no dimension long enough",
        ),
        (
            f"""ROOT r = (f32[8,8], f32[4]) all-reduce(f32[8,8] parameter(0), f32[4] parameter(1)),
                {GROUPS}, to_apply=sum""",
            "different shapes",
        ),
    ],
)
def test_does_not_fire_even_when_forced(body, reason):
    before = program(body)
    after, context = split(before, 2)
    assert str(after) == str(before)
    assert not context.changes
    assert [reason in remark.text for remark in context.refusals] == [True] * bool(reason)


def test_a_matmul_that_names_its_algorithm_keeps_its_types():
    before = layer(f"""a = bf16[12,5] convert(y)
        ROOT r = bf16[5,5] dot(a, a), {OVER_BATCH}, algorithm=dot_bf16_bf16_bf16""")
    after, _ = split(before, 2)
    assert [dot.shape.dtype for dot in after.find("dot") if dot.attr("algorithm")] == ["bf16"] * 2


def test_a_bf16_weight_gradient_of_a_shape_that_xla_cannot_widen_itself_runs(assert_same_results):
    before = program(f"""
        x = bf16[32,2] parameter(0)
        h = f32[32,16,2] dot(f32[32,2] convert(x), f32[2,16,2] parameter(1)), {MATMUL}
        y = f32[32,16,2] all-reduce(h), {GROUPS}, to_apply=sum
        ROOT r = bf16[2,16,2] dot(x, bf16[32,16,2] convert(y)), {OVER_BATCH}""")
    after, _ = split(before, 2)
    terms = [dot for dot in after.find("dot") if dot.shape.dims == (2, 16, 2)]
    assert [x.shape.dtype for dot in terms for x in (dot, *dot.operands)] == ["f32"] * 6
    assert_same_results(before, after)
