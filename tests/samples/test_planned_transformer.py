import importlib
from pathlib import Path

import jax
import numpy as np
import pytest

from hlotool.xla.execute import compile_quickly

SAMPLES = Path(__file__).parents[2] / "samples"


@pytest.fixture(scope="module")
def train():
    """One step's loss and new state, on the devices that the sizes multiply to."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(SAMPLES)
        sample, common = map(importlib.import_module, ("planned_transformer", "common"))

    def run(recompute="layer", **sizes):
        shape = [sizes.get(axis, 1) for axis in sample.AXES]
        mesh = jax.sharding.Mesh(np.reshape(jax.devices()[: np.prod(shape)], shape), sample.AXES)
        step, arguments, tokens = sample.build(mesh, model="tiny", sequence=16, batch=8, recompute=recompute)
        assert tokens == 128
        (weights, mean, variance), inputs, targets = common.fill(arguments)
        state = weights, jax.tree.map(lambda m: 0 * m, mean), variance  # the new mean is then the gradient's
        compiled = compile_quickly(step.lower(state, inputs, targets), {})
        (_, mean, _), loss = compiled(state, inputs, targets)
        return float(loss), jax.tree.map(np.asarray, mean)

    return run


@pytest.fixture(scope="module")
def alone(train):
    return train()


@pytest.mark.parametrize(
    "layout",
    [
        {"data": 2, "expert": 2, "context": 2},
        {"pipeline": 2, "fsdp": 2, "tensor": 2, "recompute": "attention"},
    ],
    ids=lambda layout: "-".join(layout),
)
def test_every_axis_gives_one_devices_loss_and_gradients(train, alone, layout):
    loss, gradients = train(**layout)
    assert loss == pytest.approx(alone[0], rel=1e-5)
    for ours, expected in zip(jax.tree.leaves(gradients), jax.tree.leaves(alone[1]), strict=True):
        assert np.abs(expected).max() > 1e-5
        np.testing.assert_allclose(ours, expected, atol=1e-4 * np.abs(expected).max())
