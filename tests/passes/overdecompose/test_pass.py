"""The pass on whole programs: equal results, the choice of the batch and of k, and the staggering."""

import collections
import itertools

import networkx as nx
import pytest

import hlotool
from hlotool.hlo import opcodes
from hlotool.passes.cleanup import to_dataflow
from hlotool.passes.decompose import DecomposeCollectives
from hlotool.passes.overdecompose import OverDecompose
from hlotool.rewrite.manager import run_pass
from hlotool.tools.analyze.modelling import cost_model

V6E = {"chip": "v6e", "topology": "2x2", "collectives": "sparsecore"}


@pytest.fixture
def sample(samples):
    return lambda name, stage="small.hlo": hlotool.load(samples / f"dumps/{name}.{stage}")


def run(module, chosen, *, force=True, **machine):
    context = hlotool.PassContext(lambda: cost_model(module, **V6E | machine), force=force)
    return run_pass(module, chosen, context, to_dataflow)


def collectives(module):
    return collections.Counter(op.opcode for op in module.find(*opcodes.COLLECTIVE))


def step_seconds(module):
    return hlotool.estimate(module, **V6E).step_seconds


@pytest.mark.parametrize(
    ("name", "chunks"),
    [
        ("convnet", 2),
        ("embedding", 3),
        ("ffn_sequence_parallel", 3),
        ("ffn_tensor_parallel", 4),
        ("fp8_layer", 4),
        ("mixture_of_experts", 3),
        ("mlp", 4),
        ("pipeline", 2),
        ("transformer_tensor_parallel", 2),
    ],
)
def test_samples_give_equal_results(name, chunks, sample, assert_same_mathematics, assert_same_results):
    before = sample(name)
    after, report = run(before, OverDecompose(chunks=chunks))
    assert report.changes
    is_narrow = any(op.shape.dtype.startswith(("bf16", "f8")) for op in before.instructions())
    (assert_same_results if is_narrow else assert_same_mathematics)(before, after)


@pytest.mark.parametrize(("seed", "devices", "chunks"), [(0, 2, 4), (1, 3, 2), (4, 4, 3), (3, 8, 2)])
def test_random_programs_give_equal_results(seed, devices, chunks, random_program, assert_same_results):
    before = random_program(seed, devices)
    after, report = run(before, OverDecompose(chunks=chunks))
    assert report.changes
    assert_same_results(before, after)


@pytest.mark.parametrize("form", ["unrolled", "rolled"])
def test_splits_a_ring_of_permutes(form, sample, assert_same_mathematics):
    before = sample("ffn_sequence_parallel")
    rings, _ = run(before, DecomposeCollectives(form=form))
    after, _ = run(rings, OverDecompose(chunks=2))
    assert collectives(after)["collective-permute"] > collectives(rings)["collective-permute"]
    assert_same_mathematics(before, after)


def test_its_chunks_can_become_rings(sample, assert_same_mathematics):
    before = sample("ffn_sequence_parallel")
    after, report = run(run(before, OverDecompose(chunks=2))[0], DecomposeCollectives())
    assert report.changes
    assert_same_mathematics(before, after)


def test_can_be_applied_twice(sample, assert_same_mathematics):
    before = sample("ffn_sequence_parallel")
    after, _ = run(run(before, OverDecompose(chunks=2))[0], OverDecompose(chunks=2))
    assert collectives(after) == {"all-gather": 4, "reduce-scatter": 4}
    assert_same_mathematics(before, after)


@pytest.mark.parametrize("name", ["ffn_sequence_parallel", "embedding"])
def test_golden(name, sample, hlo_golden):
    # test_samples_give_equal_results runs these very modules.
    hlo_golden(run(sample(name), OverDecompose(chunks=3))[0])


@pytest.mark.parametrize("stage", ["partitioned.hlo.xz", "compiled.hlo.xz"])
def test_finds_the_tokens_and_not_the_width(stage, sample):
    after, _ = run(sample("ffn_tensor_parallel", stage), OverDecompose(chunks=4))
    assert [op.shape.dims for op in after.find("all-reduce")] == [(16384 // 4, 4096)] * 7 * 4
    assert len({op.attr("channel_id") for op in after.find("all-reduce")}) == 7 * 4


def test_splits_inside_scanned_layers_but_not_their_stacked_activations(sample):
    before = sample("transformer_tensor_parallel")
    after, _ = run(before, OverDecompose(chunks=2))
    bodies = [loop.callee("body") for loop in after.find("while")]
    assert [len(body.find("all-reduce")) for body in bodies] == [2 * 2, 3 * 2]  # q, k and v share one
    assert not [op for body in bodies for op in body.find("slice") if op.shape.dims[:1] == (3,)]


def test_experts_exchange_their_tokens_chunk_by_chunk(sample):
    after, _ = run(sample("mixture_of_experts"), OverDecompose(chunks=2))
    assert collectives(after) == {"all-to-all": 3 * 2, "all-reduce": 2}
    assert not after.find("concatenate")


def test_only_transfers_wait_for_one_another(sample):
    after, _ = run(sample("ffn_tensor_parallel"), OverDecompose(chunks=2))
    graph, sums = after.entry.graph, after.entry.find("all-reduce")
    for earlier, later in itertools.pairwise(sums):
        assert nx.has_path(graph, earlier, later)  # so XLA can't merge them
        barrier = later.operands[0].operands[0]
        matmul = barrier.operands[0].operands[0]
        assert matmul.opcode == "dot"
        assert not nx.has_path(graph, earlier, matmul)  # so it can run while `earlier` is in flight


def test_picks_a_count_that_pays_and_reports_its_gain(sample):
    before = sample("ffn_tensor_parallel", "partitioned.hlo.xz")
    after, report = run(before, OverDecompose(), force=False)
    gain = step_seconds(before) - step_seconds(after)
    assert gain > 0
    assert [remark.gain_seconds for remark in report.changes] == [pytest.approx(gain, rel=0.05)]


@pytest.mark.parametrize(
    ("name", "stage", "machine", "reason"),
    [
        ("ffn_tensor_parallel", "small.hlo", {}, "2 chunks would"),
        ("ffn_tensor_parallel", "partitioned.hlo.xz", {"collectives": "blocking"}, "blocking"),
        ("ffn_tensor_parallel", "partitioned.hlo.xz", {"collectives": None}, "--collectives sparsecore"),
        ("mlp", "partitioned.hlo.xz", {}, "multiply its traffic"),
    ],
    ids=["latency-bound", "no overlap", "no flag", "data parallel"],
)
def test_declines_where_it_does_not_pay(name, stage, machine, reason, sample):
    before = sample(name, stage)
    after, report = run(before, OverDecompose(), force=False, **machine)
    assert after is before
    assert len(report.refusals) == collectives(before).total()
    assert reason in report.refusals[0].text


@pytest.mark.parametrize("chunks", [1, 0, -2, 2.5, "2"])
def test_refuses_a_count_that_makes_no_sense(chunks):
    with pytest.raises(hlotool.HloError, match="can't split work into"):
        OverDecompose(chunks=chunks)


def test_no_two_chunks_slice_one_array_which_xla_would_fuse_into_one_loop(sample):
    after, _ = run(sample("ffn_tensor_parallel"), OverDecompose(chunks=4))
    sources = [each.operands[0] for each in after.find("slice")]
    assert len(set(sources)) == len(sources) >= 4


def test_gathers_alone_are_split_without_a_chain(assert_same_results):
    before = hlotool.parse("""HloModule m, num_partitions=2
        ENTRY e {
          x = f32[8,4] parameter(0)
          w = f32[8,4] parameter(1)
          g = f32[8,8] all-gather(x), dimensions={1}, replica_groups={{0,1}}, channel_id=1,
            use_global_device_ids=true
          ROOT y = f32[8,4] dot(g, w), lhs_contracting_dims={1}, rhs_contracting_dims={0}
        }""")
    after, _ = run(before, OverDecompose(chunks=2), topology=None)
    first, second = after.find("all-gather")
    assert not second.depends_on(first)
    assert_same_results(before, after)


@pytest.mark.parametrize("body_alone", [1e-3, None], ids=["a tie", "as it is"])
def test_a_tie_in_a_loop_s_body_is_broken_in_the_whole_step(body_alone, monkeypatch):
    array, matmul = "bf16[8192,4096]", "lhs_contracting_dims={1}, rhs_contracting_dims={0}"
    state = f"(s32[], {array}, bf16[4096,4096])"
    module = hlotool.parse(f"""HloModule m, replica_count=4
        sum {{ a = bf16[] parameter(0) b = bf16[] parameter(1) ROOT c = bf16[] add(a, b) }}
        more {{
          s = {state} parameter(0)
          i = s32[] get-tuple-element(s), index=0
          n = s32[] constant(8)
          ROOT less = pred[] compare(i, n), direction=LT
        }}
        layer {{
          s = {state} parameter(0)
          i = s32[] get-tuple-element(s), index=0
          x = {array} get-tuple-element(s), index=1
          w = bf16[4096,4096] get-tuple-element(s), index=2
          y = {array} dot(x, w), {matmul}
          r = {array} all-reduce(y), replica_groups={{{{0,1,2,3}}}}, to_apply=sum
          z = {array} dot(r, w), {matmul}
          one = s32[] constant(1)
          j = s32[] add(i, one)
          ROOT t = {state} tuple(j, z, w)
        }}
        ENTRY e {{
          x = {array} parameter(0)
          w = bf16[4096,4096] parameter(1)
          zero = s32[] constant(0)
          s = {state} tuple(zero, x, w)
          ROOT loop = {state} while(s), condition=more, body=layer
        }}""")
    seconds = hlotool.PassContext.seconds_once_compiled
    monkeypatch.setattr(
        hlotool.PassContext,
        "seconds_once_compiled",
        lambda self, part: body_alone if body_alone and not part.find("while") else seconds(self, part),
    )
    after, report = run(module, OverDecompose(chunks=2), force=False)
    (change,) = report.changes
    assert 8 * change.gain_seconds == pytest.approx(step_seconds(module) - step_seconds(after), rel=0.15)
