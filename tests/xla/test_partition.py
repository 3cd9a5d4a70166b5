import re
import subprocess
import sys

import pytest

from hlotool import HloError
from hlotool.hlo import parse
from hlotool.xla.partition import partition

TABLE = ", ".join(map(str, range(64)))
OLD_STYLE = f"""HloModule old_style
ENTRY main {{
  x = f32[64] parameter(0), sharding={{devices=[4]<=[4]}}
  known = f32[64] constant({{{TABLE}}})
  first = f32[64] constant({{...}})
  second = f32[64] constant({{...}})
  a = f32[64] add(x, known)
  b = f32[64] multiply(a, first)
  c = f32[64] subtract(b, second)
  ROOT out = f32[64] custom-call(c), custom_call_target="annotate_device_placement",
    custom_call_has_side_effect=true, frontend_attributes={{_xla_buffer_placement="pinned_host"}}
}}
"""


def test_a_resharding_becomes_collectives(faults):
    text = partition((faults / "involuntary_remat.pre.hlo").read_text(), 4)
    # f32[64,128,256] comes in split 2 x 1 x 2, and leaves split 1 x 4 x 1.
    assert re.search(r"entry_computation_layout=\{\(f32\[32,128,128\]\S*\)->f32\[64,32,256\]", text)
    assert "num_partitions=4" in text
    assert any(i.opcode.startswith("all-") for i in parse(text).entry.instructions)


def test_constants_stay_whole_or_stay_elided_and_offloading_survives():
    text = partition(OLD_STYLE, 4)
    assert "f32[16]{0} parameter(0)" in text
    assert f"constant({{{TABLE}}})" in text
    assert text.count("constant({...})") == 2
    assert re.findall(r'custom_call_target="(.*?)"', text) == ["MoveToHost"]


def test_shardy_stays_on_when_results_carry_old_style_shardings():
    """As in an XLA dump, the result's Shardy note is on a side branch and its old one on a reshape."""
    note = r'xla.sdy.sharding="#sdy.sharding_per_value<[<@mesh, [{}]>]>"'
    text = partition(
        rf"""HloModule m, frontend_attributes={{xla.sdy.meshes={{mesh = #sdy.mesh<["x"=2]>}}}}
ENTRY main {{
  p = f32[8] parameter(0), frontend_attributes={{xla.sdy.sharding="#sdy.sharding<@mesh, [{{\"x\"}}]>"}}
  n = f32[8] negate(p)
  r = f32[8] custom-call(n), custom_call_target="xla.sdy.FuncResultSharding",
    custom_call_has_side_effect=true, frontend_attributes={{{note}}}
  out = f32[8] reshape(n), sharding={{replicated}}
  ROOT t = (f32[8]) tuple(out), sharding={{{{replicated}}}}
}}""",
        2,
    )
    assert "f32[4]{0} parameter(0)" in text
    assert "all-gather" in text


def test_shardings_may_name_mesh_axes():
    text = "ENTRY e { ROOT x = f32[8] parameter(0), sharding={mesh['a'=2,'b'=2], [{'b'}]} }"
    assert "f32[4]{0} parameter(0)" in partition(text, 4)


def test_a_pod_has_more_devices_than_the_cpu_client_allows():
    text = partition("ENTRY e { ROOT x = f32[16384] parameter(0), sharding={devices=[8192]<=[8192]} }", 8192)
    assert "f32[2]{0} parameter(0)" in text


def test_a_failure_says_how_to_dump_the_module_partitioned():
    with pytest.raises(HloError, match="--stage partitioned"):
        partition(OLD_STYLE.replace("add(x, known)", "add(x, missing)"), 4)


def test_the_parent_needs_no_jax():
    code = "import sys, hlotool.xla.partition, hlotool.tools.dump; sys.exit('jax' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_partly_manual_shard_map():
    import jax

    mesh = jax.sharding.AbstractMesh((2, 2), ("p", "t"), axis_types=(jax.sharding.AxisType.Auto,) * 2)
    rows = jax.P("p")
    double = jax.shard_map(
        lambda x: x * 2, mesh=mesh, in_specs=rows, out_specs=rows, axis_names={"p"}, check_vma=False
    )
    x = jax.ShapeDtypeStruct((8, 4), "float32", sharding=jax.NamedSharding(mesh, rows))
    text = jax.jit(double).trace(x).lower(lowering_platforms=("cpu",)).as_text("hlo")
    assert re.search(r"f32\[4,4\]\S* multiply", partition(text, 4))


@pytest.mark.parametrize(
    ("root", "unknown"),
    [
        ("pred[8] compare(x, x), direction=LT, next_year=TOTAL", "attribute `next_year`"),
        ("f32[8] exp-next-year(x)", "opcode `exp-next-year`"),
    ],
)
def test_a_newer_jaxs_module_asks_for_an_upgrade(root, unknown):
    text = f"ENTRY e {{ x = f32[8] parameter(0), sharding={{devices=[4]<=[4]}} ROOT y = {root} }}"
    with pytest.raises(HloError, match=f"doesn't know the {unknown}.*newer JAX: upgrade"):
        partition(text, 4)
