import gc
import importlib.util
import os
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import settings

from hlotool.cli import main

# Set before anything imports jax: otherwise libtpu asks a cloud metadata server where it is.
os.environ["TPU_SKIP_MDS_QUERY"] = "1"
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_NUM_CPU_DEVICES"] = "8"
os.environ["HLOTOOL_JIT_CACHE"] = "off"  # the tests of the cache give it a folder of their own
# These programs run for less time than LLVM would spend on them. XLA's own passes, such as fusion, are not
# affected. libtpu reads the variable too, and must compile as it does for users.
if not importlib.util.find_spec("libtpu"):
    os.environ.setdefault(
        "XLA_FLAGS", "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
    )

gc.set_threshold(50_000)  # JAX's caches make each full collection long, and it frees little

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

pytest_plugins = [
    "hlotool.pytest_plugin",
    "tests.fixtures.forking",
    "tests.fixtures.jax_programs",
    "tests.fixtures.programs",
    "tests.fixtures.running",
]

ROOT = Path(__file__).parent.parent


def pytest_runtest_setup(item):
    if item.get_closest_marker("tpu") and not importlib.util.find_spec("libtpu"):
        pytest.skip("needs libtpu: pip install '.[tpu]'")


@pytest.fixture(scope="session")
def faults():
    return ROOT / "tests/data/faults"


@pytest.fixture(scope="session")
def forms():
    return ROOT / "tests/data/forms"


@pytest.fixture(scope="session")
def samples():
    return ROOT / "samples"


@pytest.fixture
def cli():
    """Runs `hlotool ARGS...` in this process. A traceback fails the test."""

    def run(*args, stdin=None):
        return CliRunner().invoke(main, [str(arg) for arg in args], input=stdin, catch_exceptions=False)

    return run
