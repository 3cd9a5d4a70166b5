import pytest

import hlotool
from tests.fixtures.hlo_text import CONTRACT, ON_ALL, scheduled

SHARD, WHOLE = "bf16[1024,8192]", "bf16[8192,8192]"
GATHER = f"""g {{ p = {SHARD} parameter(0)
  ROOT r = {WHOLE} all-gather(p), dimensions={{0}}, replica_groups=[1,8]<=[8], {ON_ALL} }}, execution_thread="sparsecore" """
THREAD = 'async_execution_thread="sparsecore"'
INPUTS = [f"w = {SHARD} parameter(0)", f"a = {WHOLE} parameter(1)"]
BEFORE, BESIDE = f"m = {WHOLE} dot(a, a), {CONTRACT}", f"n = {WHOLE} negate(m)"
USE = f"ROOT r = {WHOLE} add(n, d)"


@pytest.mark.parametrize("mode", ["as-compiled", "blocking"])
def test_a_call_with_late_operands_is_timed_as_one_that_starts_when_they_come(mode):
    late = [
        f's = ((), (), u32[]) custom-call-start(), {THREAD}, custom_call_target="any", called_computations={{g}}',
        BEFORE,
        f"u = (({SHARD}), {WHOLE}, u32[]) custom-call-update(s, w)",
        BESIDE,
        f"d = {WHOLE} custom-call-done(u)",
    ]
    plain = [
        BEFORE,
        f"s = (({SHARD}), {WHOLE}) call-start(w), {THREAD}, to_apply=g",
        BESIDE,
        f"d = {WHOLE} call-done(s)",
    ]
    modules = [scheduled(*INPUTS, *lines, USE, devices=8, computations=GATHER) for lines in (late, plain)]
    text = str(modules[0])
    new, old = (hlotool.estimate(module, chip="7x", collectives=mode) for module in modules)
    assert new.exposed_collective_seconds > 0
    assert new.to_dict() == old.to_dict()
    assert str(modules[0]) == text


@pytest.mark.tpu
def test_what_this_libtpu_offloads_is_understood(samples):
    text = hlotool.dump_script(
        samples / "embedding.py", ["small"], stage="compiled", chip="7x", topology="2x2x1"
    )
    result = hlotool.estimate(hlotool.parse(text))
    assert not result.unmodelled
    assert any(op.resource == "ici" for op in result.ops)
