"""Scripts that ask for a slice themselves, or that look closely at their arrays."""

import json

import pytest

AHEAD_OF_TIME = """
import json, sys
import jax, jax.numpy as jnp
from jax.experimental.serialize_executable import serialize
from jax.experimental.topologies import get_topology_desc

devices = get_topology_desc(sys.argv[1], "tpu", **json.loads(sys.argv[2])).devices
rows = jax.NamedSharding(jax.sharding.Mesh(devices, ("data",)), jax.P("data"))
x = jax.ShapeDtypeStruct((8 * len(devices), 128), jnp.float32, sharding=rows)
compiled = jax.jit(lambda x: x.T @ x).lower(x).compile()
open("step.pickle", "wb").write(serialize(compiled)[0])
"""

# Each line must give what it gives on real arrays: it is the same under plain Python with eight devices.
INSPECTIONS = """
import pickle, tempfile
import jax, jax.numpy as jnp, numpy as np
from jax._src import api
from jax.experimental import multihost_utils

devices = jax.devices()
mesh = jax.sharding.Mesh(devices, ("d",))
rows = jax.NamedSharding(mesh, jax.P("d"))
large = jax.jit(lambda: jnp.ones((2048, 1024)))()
other = large + 1
tempfile.gettempdir()

# As flax.jax_utils.replicate does, until long after real arrays have run out.
for size in [2**14] * 20 + [2**12] * 40 + [2**10] * 40 + [64] * 40:
    assert jax.device_put(jnp.stack([jnp.zeros(size)] * 8), rows).shape == (8, size)
assert jax.device_put(np.arange(16), rows).tolist() == list(range(16))
assert jax.device_put(jnp.arange(256), rows).sharding == rows

assert api.device_put_replicated(large, devices).shape == (8, 2048, 1024)
assert api.device_put_sharded([large] * 8, devices).sharding.num_devices == 8
whole = multihost_utils.host_local_array_to_global_array(large, mesh, jax.P("d"))
assert whole.addressable_shards[0].data.on_device_size_in_bytes() == 2**20
assert whole.on_device_size_in_bytes() == 2**23
assert jax.device_put(whole, jax.memory.Space.Host).sharding.memory_kind == "pinned_host"
assert jax.grad(lambda x: (x * x).sum())(whole).shape == whole.shape
assert pickle.loads(pickle.dumps(large)).shape == np.from_dlpack(large).shape == large.clone().shape
assert large.unsafe_buffer_pointer() != other.unsafe_buffer_pointer()

def last(x): return x @ x.T
jax.jit(last)(whole)
"""


@pytest.fixture
def run(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(source, command, *words):
        (tmp_path / "train.py").write_text(source)
        return cli(command, "train.py", *words)

    return run


@pytest.mark.parametrize(
    ("options", "name", "keywords", "machine"),
    [
        ([], "v5:2x2x1", {"chip_config_name": "megacore", "num_slices": 2}, ("v5p", "2x2x1", 2, 8)),
        (["--chip", "v4-8"], "v4:2x2x1", {}, ("v4", "2x2x1", 1, 8)),
        (["--chip", "v6e-4"], "v5e:2x2", {}, ("v6e", "2x2", 1, 4)),
    ],
)
def test_a_script_gets_the_slice_that_it_asks_for_unless_options_differ(
    run, options, name, keywords, machine
):
    result = run(AHEAD_OF_TIME, "analyze", *options, "--format", "json", "--", name, json.dumps(keywords))
    assert result.exit_code == 0, result.stderr
    found = json.loads(result.stdout)
    assert (found["chip"], found["topology"], found["slices"], found["devices"]) == machine
    assert found["matmul_flops"] == 2 * 8 * 128 * 128
    assert ("asked for v5e 2x2 (4 devices), and got v6e" in result.stderr) == (name == "v5e:2x2")


@pytest.mark.parametrize(
    ("name", "complaint"),
    [("v6e:4x4", "asks for v6e 4x4 (16 devices), but was given v6e 2x2"), ("v9:2x2", "names no known slice")],
)
def test_a_slice_that_cannot_be_given_is_an_error(run, name, complaint):
    result = run(AHEAD_OF_TIME, "dump", "--chip", "v6e-4", "--", name, "{}")
    assert result.exit_code == 2
    assert complaint in result.stderr


def test_arrays_without_data_pass_for_real_ones(run):
    result = run(INSPECTIONS, "dump", "--chip", "v5e-8", "--stage", "lowered")
    assert result.stdout.startswith("HloModule jit_last"), result.stderr
