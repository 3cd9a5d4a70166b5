import hlotool

SCRIPT = """
import jax

jax.config.update("jax_use_shardy_partitioner", False)
mesh = jax.make_mesh((4,), ("rows",), axis_types=(jax.sharding.AxisType.Auto,))
x = jax.ShapeDtypeStruct((32, 8), "float32", sharding=jax.NamedSharding(mesh, jax.P("rows")))
total = jax.shard_map(lambda x: jax.lax.psum(x, "rows"), mesh=mesh, in_specs=jax.P("rows"), out_specs=jax.P())
jax.jit(total).lower(x).compile()
"""


def test_a_script_that_turns_shardy_off_is_partitioned_whether_or_not_jax_obeys(cli, tmp_path):
    script, dump = tmp_path / "step.py", tmp_path / "step.hlo"
    script.write_text(SCRIPT)
    assert cli("dump", script, "--chip", "v5e", "--topology", "2x2", "-o", dump).exit_code == 0
    assert [op.shape.dims for op in hlotool.load(dump).find("all-reduce")] == [(8, 8)]
