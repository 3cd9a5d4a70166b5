import jax
import pytest

from hlotool.costmodel.kernels import KernelOptions, kernel_works
from hlotool.hlo import parse
from hlotool.xla.kernels import read_kernel


@pytest.fixture(scope="session")
def lower():
    """The module of a function that is lowered for a v5e. Arguments are (shape, dtype) pairs."""

    def run(function, *arguments, constants=False):
        device = jax.sharding.AbstractDevice(device_kind="TPU v5 lite", num_cores=1, platform="tpu")
        with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=device)):
            traced = jax.jit(function).trace(*(jax.ShapeDtypeStruct(*argument) for argument in arguments))
            computation = traced.lower(lowering_platforms=("tpu",)).compiler_ir("hlo")
        return parse(computation.as_hlo_text(constants))

    return run


@pytest.fixture(scope="session")
def works():
    """The work of each kernel in a module, in the order in which they stand."""
    return lambda module, **options: list(
        kernel_works(module, read_kernel, options=KernelOptions(**options)).values()
    )


@pytest.fixture(scope="session")
def work(lower, works):
    """The work of the one kernel in a function."""

    def run(function, *arguments, **options):
        (only,) = works(lower(function, *arguments), **options)
        return only

    return run
