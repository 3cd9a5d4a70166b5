import re

import pytest

import hlotool

LONG = "attention_with_a_name_that_no_table_has_room_for.7"
CALL = 'f32[1024,1024] custom-call(p), custom_call_target="mine"'
INLINED_TWICE = f"""HloModule m
f {{
  p = f32[1024,1024] parameter(0)
  ROOT k = {CALL}, metadata={{op_name="jit(f)/block/my_kernel/pallas_call"}}
}}
ENTRY e {{
  p = f32[1024,1024] parameter(0)
  a = f32[1024,1024] call(p), to_apply=f
  ROOT b = f32[1024,1024] call(a), to_apply=f
}}"""
FUSED = f"""HloModule m, is_scheduled=true
f {{
  p = f32[1024,1024] parameter(0)
  ROOT k = {CALL}
}}
ENTRY e {{
  p = f32[1024,1024] parameter(0)
  ROOT holder = f32[1024,1024] fusion(p), kind=kCustom, calls=f
}}"""
LONG_NAMED = f"HloModule m\nENTRY e {{\n  p = f32[1024,1024] parameter(0)\n  ROOT {LONG} = {CALL}\n}}"


@pytest.mark.parametrize(("text", "runs"), [(INLINED_TWICE, 2), (FUSED, 1)], ids=["inlined", "fused"])
def test_each_name_in_the_report_gives_the_call_its_cost(text, runs):
    module = hlotool.parse(text)
    report = hlotool.estimate(module, chip="v6e")
    names = {each.name for each in (*report.ops, *report.unmodelled)}
    assert names - {"k"}
    for name in names:
        costed = hlotool.estimate(module, chip="v6e", custom_calls={name: 1.0})
        assert (costed.step_seconds, costed.unmodelled) == (pytest.approx(runs, rel=1e-3), ())


@pytest.mark.parametrize(
    ("text", "printed", "step"),
    [(LONG_NAMED, r"\S+\u2026\S+", "1.00 s"), (INLINED_TWICE, "my_kernel", "2.00 s")],
    ids=["shortened", "scope"],
)
def test_a_name_copied_from_the_table(cli, text, printed, step):
    name = re.search(printed, cli("analyze", "-", stdin=text).stdout)[0]
    assert f"Step time    {step}" in cli("analyze", "-", "--custom-call", f"{name}=1s", stdin=text).stdout


def test_other_commands_take_those_names_and_no_others():
    module = hlotool.parse(FUSED)
    assert hlotool.diff(module, module, custom_calls={"holder": 1.0}).after.step_seconds == pytest.approx(1)
    hlotool.optimize(module, ["dce"], custom_calls={"holder": 1.0})
    with pytest.raises(hlotool.HloError, match="no custom call has the name or target p"):
        hlotool.estimate(module, custom_calls={"p": 1.0})
