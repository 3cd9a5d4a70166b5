"""Tokens in a step, and the rates, dollars and days that follow from them."""

import json

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec

import hlotool

MESH = AbstractMesh((4, 2), ("data", "model"), axis_types=(AxisType.Auto,) * 2)


def array(dims, dtype, *spec):
    return jax.ShapeDtypeStruct(dims, dtype, sharding=NamedSharding(MESH, PartitionSpec(*spec)))


def dumped(ids, stage="partitioned"):
    table = array((512, 256), jnp.bfloat16, None, "model")
    return hlotool.dump(lambda table, ids: table[ids], table, ids, stage=stage, chip="7x", topology="2x2x1")


@pytest.mark.parametrize("stage", ["lowered", "partitioned"])
@pytest.mark.parametrize("spec", [(), ("data",), ("data", "model")])
def test_tokens_are_the_whole_input_however_it_is_sharded(stage, spec):
    result = hlotool.estimate(hlotool.parse(dumped(array((16, 128), jnp.int32, *spec), stage)))
    assert (result.tokens, result.tokens_from) == (2048, "ids int32[16,128]")


def test_tokens_are_found_in_a_tuple_of_arguments():
    text = """HloModule m, num_partitions=4, is_scheduled=true
    ENTRY e {
      all = (f32[8], s32[2,64]) parameter(0), sharding={{replicated}, {devices=[2,1,2]<=[4] last_tile_dim_replicate}}
      ids = s32[2,64] get-tuple-element(all), index=1
      ROOT next = s32[2,64] negate(ids)
    }"""
    assert hlotool.estimate(hlotool.parse(text), chip="v6e").tokens == 4 * 64
    unsharded = text.replace(", sharding=", ", unknown=")
    assert hlotool.estimate(hlotool.parse(unsharded), chip="v6e").tokens_per_second is None


def test_the_figures_of_a_run(cli):
    text = dumped(array((16,), jnp.int32))
    assert (
        "no input looks like tokens: give --tokens"
        in cli("analyze", "-", "--run-tokens", "1T", stdin=text).stdout
    )
    options = ["--tokens", "{devices}*1k", "--run-tokens", "8.64T", "--price", "7x=9"]
    found = json.loads(cli("analyze", "-", *options, "--format", "json", stdin=text).stdout)
    rate = 8000 / found["step_seconds"]
    # Eight devices are four chips, which cost a cent a second.
    expected = {
        "tokens_per_second": rate,
        "tokens_per_second_per_chip": rate / 4,
        "dollars_per_million_tokens": 1e4 / rate,
        "run_days": 1e8 / rate,
        "run_dollars": 8.64e10 / rate,
    }
    assert {key: found[key] for key in expected} == pytest.approx(expected)
    shown = cli("analyze", "-", *options, stdin=text).stdout
    assert f"{rate / 4:,.0f} tokens/s a chip" in shown
    assert all(part in shown for part in ("8,000, from --tokens", "at $9.00 a chip-hour", "for 8.6T tokens"))


@pytest.mark.parametrize("option", ["--tokens", "--run-tokens"])
@pytest.mark.parametrize("count", ["0", "-1", "many", "1/0", "1e999", "{batch}*2"])
def test_a_bad_count_is_refused(cli, faults, option, count):
    result = cli("analyze", next(faults.glob("scan_counted_once*")), option, count)
    assert result.exit_code == 2
    assert f"can't read {count!r} as the tokens" in result.stderr
