import pytest

import hlotool
from tests.fixtures.findings import (
    at,
    estimate,
)


def test_copies_of_one_line_are_merged_and_those_of_another_are_not():
    wide, tall = "f32[4096,4096]{1,0:T(8,128)}", "f32[4096,4096]{0,1:T(8,128)}"
    result = estimate(f"""x = {wide} parameter(0)
        a = {wide} negate(x)
        b = {tall} copy(a){at(3)}
        c = {wide} copy(b){at(3)}
        d = {tall} copy(c){at(9)}""")
    found = hlotool.findings(result)
    assert [(f.kind, sorted(f.instruction_names), str(f.source), f.scope) for f in found] == [
        ("copy", ["b", "c"], "model.py:3", "layer"),
        ("copy", ["d"], "model.py:9", "layer"),
    ]
    copying = sum(op.seconds for op in result.ops if op.name != "a")
    assert sum(finding.gain_seconds for finding in found) == pytest.approx(copying)
