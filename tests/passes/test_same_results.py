"""The clean-ups and fusion, forced, under XLA."""

import pytest

import hlotool
from tests.fixtures.programs import as_replicas

SAMPLES = ["convnet", "embedding", "mixture_of_experts", "mlp", "pipeline"]


@pytest.mark.parametrize("name", SAMPLES)
def test_fusion_on_samples(name, samples, assert_same_mathematics):
    module = hlotool.load(samples / f"dumps/{name}.small.hlo")
    result = hlotool.optimize(module, "fusion", force=True)
    assert result.find("fusion")
    assert_same_mathematics(module, result)


@pytest.mark.parametrize(("seed", "devices"), [(0, 2), (1, 3), (4, 4), (3, 8)])
@pytest.mark.parametrize("passes", ["fusion,schedule,unfuse", None])
def test_pipelines_on_random_programs(passes, seed, devices, random_program, assert_same_results):
    module = random_program(seed, devices)
    assert_same_results(module, hlotool.optimize(module, passes, force=True, chip="v5p"))


@pytest.mark.parametrize(("seed", "devices"), [(4, 4), (1, 3)])
def test_the_default_pipeline_on_random_replica_programs(seed, devices, random_program, assert_same_results):
    module = as_replicas(random_program(seed, devices))
    result = hlotool.optimize(module, force=True, chip="v5p")
    assert result.find("collective-permute-start")
    assert_same_results(module, result)
