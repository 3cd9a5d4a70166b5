import pytest

from hlotool.costmodel.kernels import KernelOptions, kernel_works
from hlotool.xla.kernels import read_kernel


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
