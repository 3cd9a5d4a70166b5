import pytest
from jaxlib import _hlo

import hlotool


@pytest.mark.parametrize(
    ("wanted", "given"),
    [
        ("pred", "pred_"),
        ("f8e4m3fn", "f8e4m3fn_"),
        ("c1", "c1"),
        ("f32.2", "f32.2"),
        ("__mine", "a__mine"),
        ("__xla_own", "__xla_own"),
        ("2nd half", "a2nd_half"),
        ("größe", "gr__e"),
    ],
)
def test_a_pass_may_ask_for_any_name(wanted, given):
    module = hlotool.parse("HloModule m\nENTRY e {\n ROOT x = f32[] parameter(0)\n}")
    module.entry.root = hlotool.Builder(module.entry).op("negate", module.entry.root, name=wanted)
    assert f"%{given} = f32[] negate(" in _hlo.hlo_module_from_text(str(module)).to_string()
