"""Devices that agreed on a matmul to the bit still do after a ring on its contracting dimension."""

import numpy as np
import pytest

from hlotool.xla.portable import portable
from tests.passes.decompose.cases import MATMUL, decompose, over, program

RING = over([[0, 1, 2, 3]])
REPLICATED = "sharding={replicated}"
GATHER = f"shard = f32[6,8] parameter(0)\nx = f32[6,32] all-gather(shard), {RING}, dimensions={{1}}\n"
PRODUCT = f"\nROOT y = f32[6,5] dot(x, w), {MATMUL}"
SLICED = f"""all = f32[32,20] parameter(1), {REPLICATED}
    offset = u32[] divide(u32[] partition-id(), u32[] constant(DIVISOR))
    w = f32[32,5] dynamic-slice(all, u32[] constant(0), offset), dynamic_slice_sizes={{32,5}}"""
WEIGHTS = {
    "w = f32[32,5] parameter(1), sharding={devices=[1,4]<=[4]}": False,
    "w = f32[32,5] parameter(1)": False,
    "w = f32[32,5] parameter(1), sharding={devices=[1,2,2]<=[2,2]T(1,0) last_tile_dim_replicate}": True,
    "w = f32[32,5] parameter(1), sharding={devices=[1,2,2]0,3,1,2 last_tile_dim_replicate}": True,
    f"v = f32[32,5] parameter(1)\nw = f32[32,5] all-reduce(v), {RING.replace('=1', '=2')}, to_apply=sum": True,
    SLICED.replace("DIVISOR", "1"): False,
    SLICED.replace("DIVISOR", "2"): True,
}


def keeps_its_terms(text):
    (change,) = decompose(text)[1].changes
    return "in one order" in change.text


@pytest.mark.parametrize("options", [{"direction": "one"}, {"direction": "both", "form": "rolled"}])
def test_all_devices_get_the_same_bits(options, compiled):
    after, _ = decompose(program(4, f"{GATHER}w = f32[32,5] parameter(1), {REPLICATED}{PRODUCT}"), **options)
    random = np.random.default_rng(0)
    shards, w = (random.standard_normal(dims, np.float32) for dims in ((4, 6, 8), (32, 5)))
    (found,) = compiled(portable(after))([shards, np.stack([w] * 4)])
    assert not after.find("all-gather")
    assert (found == found[0]).all()
    np.testing.assert_allclose(found[0], np.hstack(shards) @ w, atol=1e-5)


@pytest.mark.parametrize("weights", WEIGHTS, ids=range(len(WEIGHTS)))
def test_terms_are_kept_only_where_two_devices_share_the_other_operand(weights):
    assert keeps_its_terms(program(4, GATHER + weights + PRODUCT)) == WEIGHTS[weights]


@pytest.mark.parametrize(("carried", "expected"), [("w", True), ("f32[32,5] add(w, own)", False)])
def test_replication_is_followed_round_a_loop(carried, expected):
    state = "(f32[6,8], f32[32,5], f32[32,5], f32[6,5])"
    loop = f"""body {{
      s = {state} parameter(0)
      {GATHER.replace("parameter(0)", "get-tuple-element(s), index=0")}
      w = f32[32,5] get-tuple-element(s), index=1
      own = f32[32,5] get-tuple-element(s), index=2
      {PRODUCT.replace("ROOT", "")}
      ROOT next = {state} tuple(shard, {carried}, own, y)
    }}
    test {{
      s = {state} parameter(0)
      ROOT more = pred[] constant(true)
    }}"""
    entry = f"""w = f32[32,5] parameter(1), {REPLICATED}
        first = {state} tuple(f32[6,8] parameter(0), w, f32[32,5] parameter(2), f32[6,5] parameter(3))
        ROOT last = {state} while(first), condition=test, body=body"""
    assert keeps_its_terms(program(4, entry, others=loop)) == expected
