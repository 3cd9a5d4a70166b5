"""Compiling is what makes these tests slow, so they do as little of it as they can."""

import pytest


@pytest.fixture(scope="session")
def compiled():
    """`portable module -> Executable`. Many tests start from the same program."""
    from hlotool.xla.execute import Executable

    known = {}

    def compile_once(module):
        text = str(module)
        if text not in known:
            known[text] = Executable(module)
        return known[text]

    return compile_once


@pytest.fixture
def assert_same_results(assert_same_results, compiled, monkeypatch):
    monkeypatch.setattr("hlotool.tools.verify.runnable.Executable", compiled)
    return assert_same_results


@pytest.fixture(scope="session")
def assert_same_mathematics(compiled):
    """The f64 half of `assert_same_results`, for a test that isn't about types or asynchronous forms."""
    import numpy as np

    from hlotool.tools.verify.inputs import TRIALS, Inputs
    from hlotool.tools.verify.widen import widened
    from hlotool.xla.portable import portable

    def check(before, after):
        modules = [portable(before), portable(after)]
        first, second = (compiled(widened(module)) for module in modules)
        informed = set()
        for trial in TRIALS:
            arguments = Inputs(modules[0]).draw(trial, 0)
            for number, (want, got) in enumerate(zip(first(arguments), second(arguments), strict=True)):
                sizes = np.abs(want[np.isfinite(want) & (want != 0)].astype(float))
                typical = np.median(sizes) if sizes.size else 0
                np.testing.assert_allclose(got, want, rtol=1e-9, atol=1e-9 * typical, strict=True)
                informed |= {number} if sizes.size else set()
        assert len(informed) == len(modules[0].entry.root.operands), "a result was always zero or NaN"

    return check
