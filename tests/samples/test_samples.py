import importlib
import json
import lzma
import re
from pathlib import Path

import jax
import numpy as np
import pytest

import hlotool

SAMPLES = Path(__file__).parents[2] / "samples"
MANIFEST = json.loads((SAMPLES / "manifest.json").read_text())

# What each sample is there to show, in its partitioned module.
SHOWS = {
    "mlp": "all-reduce(",
    "ffn_sequence_parallel": "all-gather(",
    "ffn_tensor_parallel": "all-reduce(",
    "transformer_fsdp": "all-gather(",
    "transformer_tensor_parallel": "all-reduce(",
    "pipeline": "collective-permute(",
    "mixture_of_experts": "all-to-all(",
    "fp8_layer": "f8e4m3fn",
    "convnet": "convolution(",
    "embedding": "scatter(",
    "pallas_matmul": "tpu_custom_call",
}


def read(name):
    data = (SAMPLES / "dumps" / name).read_bytes()
    return (lzma.decompress(data) if name.endswith(".xz") else data).decode()


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(SAMPLES)
    return importlib.import_module


@pytest.mark.parametrize("name", MANIFEST["samples"])
def test_the_dumps_are_what_the_manifest_says(name):
    full = MANIFEST["samples"][name]
    for suffix, machine in [
        ("small.hlo", MANIFEST["small"]),
        ("partitioned.hlo.xz", full),
        ("compiled.hlo.xz", full),
    ]:
        text = read(f"{name}.{suffix}")
        header, comment = text.split("\n", 2)[:2]
        assert f"chip={machine['chip']} topology={machine['topology']} " in comment
        assert f"num_partitions={machine['devices']}" in header
        assert ("is_scheduled=true" in header) == suffix.startswith("compiled")
        assert f'"samples/{name}.py"' in text
        assert not re.search(r'^\d+ "/', text, re.MULTILINE)
        if not suffix.startswith("compiled"):
            assert SHOWS[name] in text
            assert "constant({...})" not in text


@pytest.mark.parametrize("name", MANIFEST["samples"])
def test_the_small_dump_has_its_programs_arguments(load, name):
    function, arguments = load(name).build("small", MANIFEST["small"]["devices"])
    function.trace(*arguments)
    layout = read(f"{name}.small.hlo").partition("entry_computation_layout=")[2].partition("->")[0]
    shards = [a.sharding.shard_shape(a.shape) for a in jax.tree.leaves(arguments)]
    assert re.findall(r"\[([\d,]*)\]", layout) == [",".join(map(str, shape)) for shape in shards]


def test_both_transformers_run_and_agree(load):
    losses = []
    for name, devices in [("transformer_fsdp", 8), ("transformer_tensor_parallel", 2)]:
        step, arguments = load(name).build("small", devices)
        losses.append(float(step(*load("common").fill(arguments))[1]))
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)
    assert losses[0] == pytest.approx(np.log(64), rel=0.25)  # an untrained model guesses among 64 words


def test_the_packaged_sample_is_the_compiled_transformer():
    packaged = Path(hlotool.__file__).parent / "samples/transformer.hlo.xz"
    assert packaged.read_bytes() == (SAMPLES / "dumps/transformer_fsdp.compiled.hlo.xz").read_bytes()
