"""No pass makes a device wait for one that takes another branch, or another number of trips."""

import multiprocessing
from importlib.metadata import version

import pytest

import hlotool
from hlotool.hlo import opcodes
from tests.fixtures.programs import as_replicas
from tests.fixtures.texts import MATMUL, module_of, rewritten

SECONDS = 60
PAIRS = "channel_id=1, replica_groups={{0,1},{2,3}}, use_global_device_ids=true"
ARRAY = "f32[8,8]"


def verdict_on(before, after):
    from hlotool.tools.verify.compare import compare

    verdict = compare(before, after)
    return verdict.status, str(verdict)


@pytest.fixture(scope="module")
def assert_finishes_alike():
    """Runs both modules in a child, which serves every test until one deadlocks in it."""
    pools = []

    def check(before, after):
        if not pools:
            pools.append(multiprocessing.get_context("spawn").Pool(1))
        try:
            status, text = pools[0].apply_async(verdict_on, (before, after)).get(SECONDS)
        except multiprocessing.TimeoutError:
            pools.pop().terminate()
            pytest.fail(f"deadlock: no result after {SECONDS} s")
        assert status == "equal", text

    yield check
    for pool in pools:
        pool.terminate()


def test_a_branch_that_one_stage_takes_gets_no_ring(faults, assert_finishes_alike):
    module = hlotool.load(faults / "trials/stage_cond.hlo")
    result, reasons = rewritten(module, "decompose-collectives", force=True, chip="v5e")
    assert "a permute waits for every device" in reasons
    assert_finishes_alike(module, result)


def test_nor_does_it_where_a_ring_would_pay(faults):
    result = hlotool.optimize(hlotool.load(faults / "trials/stage_cond_big.hlo"), chip="v5e")
    assert not result.find("collective-permute", "collective-permute-start")


@pytest.mark.parametrize(
    ("seed", "devices", "replicas"), [(0, 4, False), (1, 4, True), (2, 8, False), (3, 4, False), (4, 4, True)]
)
def test_random_programs_in_stages(seed, devices, replicas, random_staged_program, assert_finishes_alike):
    module = random_staged_program(seed, devices)
    module = as_replicas(module) if replicas else module
    result, reasons = rewritten(module, None, force=True)
    assert "a permute waits for every device" in reasons
    assert result.entry.find("collective-permute-start", "while"), "the layer that all devices run has a ring"
    assert_finishes_alike(module, result)


def both_branches(condition):
    """Each device sums with its partner, from whichever branch it is in."""
    layer = f"""{{
        x = {ARRAY} parameter(0)
        y = {ARRAY} dot(x, x), {MATMUL}
        a = {ARRAY} all-reduce(y), {PAIRS}, to_apply=sum
        b = {ARRAY} all-reduce(SECOND), {PAIRS}, to_apply=sum
        ROOT r = {ARRAY} COMBINE(a, b)
    }}"""
    first = layer.replace("SECOND", "a").replace("COMBINE", "add")
    second = layer.replace("SECOND", f"{ARRAY} tanh(a)").replace("COMBINE", "subtract")
    entry = f"""x = {ARRAY} parameter(0)
        id = u32[] partition-id()
        which = s32[] convert(u32[] {condition}(id, u32[] constant(2)))
        ROOT r = {ARRAY} conditional(which, x, x), branch_computations={{first, second}}"""
    return module_of(entry, f"first {first}\nsecond {second}", devices=4)


def test_collectives_that_meet_across_branches_stay_as_they_are(assert_finishes_alike):
    module = both_branches("remainder")
    result, reasons = rewritten(module, None, force=True)
    kept = [(op.opcode, op.attr("channel_id")) for op in result.find(*opcodes.COLLECTIVE)]
    assert kept == [("all-reduce", "1")] * 4
    assert "may answer it from another branch" in reasons
    if version("jaxlib").startswith("0.10."):  # 0.12 doesn't pair them up on a CPU, even as they were
        assert_finishes_alike(module, result)


def test_they_are_split_where_a_whole_group_takes_one_branch(assert_finishes_alike):
    module = both_branches("divide")
    result, _ = rewritten(module, None, force=True)
    assert len(result.find("all-reduce-start")) == 8
    assert_finishes_alike(module, result)


def staged_loop(condition, bound):
    """In a branch, `partition-id // bound` trips of a gather and its matmul."""
    state = f"(s32[], s32[], f32[4,8], {ARRAY})"
    others = f"""body {{
        s = {state} parameter(0)
        shard = f32[4,8] get-tuple-element(s), index=2
        i = s32[] get-tuple-element(s), index=0
        trip = f32[4,8] broadcast(f32[] convert(i)), dimensions={{}}
        shifted = f32[4,8] add(shard, trip)
        w = {ARRAY} all-gather(shifted), {PAIRS}, dimensions={{0}}
        x = {ARRAY} get-tuple-element(s), index=3
        y = {ARRAY} dot(x, w), {MATMUL}
        n = s32[] get-tuple-element(s), index=1
        ROOT next = {state} tuple(s32[] add(i, s32[] constant(1)), n, shard, y)
    }}
    test {{
        s = {state} parameter(0)
        i = s32[] get-tuple-element(s), index=0
        n = s32[] get-tuple-element(s), index=1
        ROOT more = pred[] compare(i, n), direction=LT
    }}
    idle {{
        ROOT x = {ARRAY} parameter(0)
    }}
    busy {{
        x = {ARRAY} parameter(0)
        shard = f32[4,8] slice(x), slice={{[0:4], [0:8]}}
        n = s32[] convert(u32[] divide(u32[] partition-id(), u32[] constant({bound})))
        last = {state} while({state} tuple(s32[] constant(0), n, shard, x)), condition=test, body=body
        ROOT y = {ARRAY} get-tuple-element(last), index=3
    }}"""
    entry = f"""x = {ARRAY} parameter(0)
        which = s32[] convert(u32[] {condition}(u32[] partition-id(), u32[] constant(2)))
        ROOT r = {ARRAY} conditional(which, x, x), branch_computations={{idle, busy}}"""
    return module_of(entry, others, devices=4)


@pytest.mark.parametrize(("condition", "is_moved"), [("remainder", False), ("divide", True)])
def test_a_gather_leaves_its_loop_only_for_a_place_that_its_group_reaches(
    condition, is_moved, assert_finishes_alike
):
    """With `remainder`, one device of each pair reaches the loop, which then runs no trip."""
    module = staged_loop(condition, bound=2 if is_moved else 4)
    result, reasons = rewritten(module, "schedule", force=True)
    assert bool(result.computation("busy").find("all-gather-start")) == is_moved
    assert ("not all devices may reach it" in reasons) != is_moved
    assert_finishes_alike(module, result)


def test_a_second_loop_in_a_branch_is_judged_after_the_first_was_rebuilt():
    module = staged_loop("divide", bound=2)
    busy = module.computation("busy")
    (loop,) = busy.find("while")
    again = hlotool.Builder(busy).clone(loop, [loop])
    busy.root.set_operands([again])
    result, _ = rewritten(module, "schedule", force=True)
    assert len(result.computation("busy").find("all-gather-start")) == 2
