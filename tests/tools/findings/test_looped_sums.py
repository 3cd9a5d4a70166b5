import pytest

from tests.fixtures.findings import RING, SUM, estimate, of_kind

G = "f32[2048,2048]"
STACK = "f32[8,2048,2048]"
SCALED = f"""eight = f32[] constant(8)
    wide = {G} broadcast(eight), dimensions={{}}
    term = {G} divide(total, wide)
    next = {G} add(kept, term)"""
STACKED = f"""row = f32[1,2048,2048] reshape(total)
    next = {STACK} dynamic-update-slice(kept, row, i, i, i)"""
SUMMED = f"zero = f32[] constant(0)\n y = {G} reduce(out, zero), dimensions={{0}}, to_apply=sum"


def loop(keeping, *, kept=G, reads="x", after=""):
    """Eight trips, each with an all-reduce."""
    state = f"(s32[], {G}, {kept})"
    before = f"""{SUM}
        test {{ s = {state} parameter(0)
            n = s32[] get-tuple-element(s), index=0
            end = s32[] constant(8)
            ROOT more = pred[] compare(n, end), direction=LT }}
        body {{ p = {state} parameter(0)
            i = s32[] get-tuple-element(p), index=0
            x = {G} get-tuple-element(p), index=1
            kept = {kept} get-tuple-element(p), index=2
            own = {G} tanh({reads})
            total = {G} all-reduce(own), {RING}, to_apply=sum
            {keeping}
            one = s32[] constant(1)
            j = s32[] add(i, one)
            ROOT t = {state} tuple(j, x, next) }}"""
    body = f"""x0 = {G} parameter(0)
        kept0 = {kept} parameter(1)
        first = s32[] constant(0)
        start = {state} tuple(first, x0, kept0)
        loop = {state} while(start), condition=test, body=body
        out = {kept} get-tuple-element(loop), index=2
        {after}"""
    return estimate(body, devices=4, before=before)


@pytest.mark.parametrize(("keeping", "more"), [(SCALED, {}), (STACKED, {"kept": STACK, "after": SUMMED})])
def test_one_all_reduce_of_eight_is_needed(keeping, more):
    result = loop(keeping, **more)
    (finding,) = of_kind(result, "sum-in-loop")
    assert finding.gain_seconds == pytest.approx(result.exposed_collective_seconds * 7 / 8)


@pytest.mark.parametrize(
    ("keeping", "more"),
    [
        (SCALED, {"reads": "kept"}),
        (SCALED.replace("divide(total, wide)", "multiply(total, total)"), {}),
        (STACKED, {"kept": STACK}),
    ],
    ids=["the next trip reads it", "squared", "all returned"],
)
def test_a_sum_that_the_loop_needs_stays(keeping, more):
    assert of_kind(loop(keeping, **more), "sum-in-loop") == []
