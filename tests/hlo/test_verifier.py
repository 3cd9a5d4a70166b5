import re

import pytest

from hlotool.hlo import HloError, parse, verify

HEAD = """HloModule m, is_scheduled=true, num_partitions=4
add {
  x = f32[] parameter(0)
  y = f32[] parameter(1)
  ROOT s = f32[] add(x, y)
}
ENTRY e {
  a = f32[4,8] parameter(0)
  z = f32[] constant(0)
"""
GLOBAL = "channel_id=1, use_global_device_ids=true"

BROKEN = [
    ("b = f32[4,9] negate(a)", "declared f32[4,9], but its operands give f32[4,8]"),
    ("b = s32[4,8] negate(a)", "declared s32[4,8]"),
    ("b = f32[4,8] add(a, z)", "its operands differ"),
    ("b = f32[4,8] async-update()", "needs its start"),
    ("s = (f32[]) copy-start() b = f32[] copy-done(s)", "needs an operand"),
    ("b = f32[4,8] add(a)", "takes 2 operands, not 1"),
    ("b = f32[4,4] dot(a, a), lhs_contracting_dims={1}, rhs_contracting_dims={0}", "contracts [8]"),
    ("b = f32[4,4] dot(a, a), lhs_contracting_dims={5}, rhs_contracting_dims={1}", "a dimension that isn't"),
    ("b = f32[4,8] convolution(a, a), dim_labels=bf_io->bf", "contracts 8 features"),
    ("b = f32[8,4] transpose(a), dimensions={0,0}", "must be distinct"),
    ("b = f32[4,2,8] broadcast(a), dimensions={0,1}", "doesn't fit dimensions"),
    ("b = f32[4,9] slice(a), slice={[0:4], [0:9]}", "doesn't lie within"),
    ("b = f32[8] reduce(a, z), dimensions={1}, to_apply=add", "operands give f32[4]"),
    ("b = f32[4] reduce(a, z), dimensions={1}, to_apply=missing", "doesn't define"),
    ("b = f32[4] reduce(a, z), dimensions={1}", "needs a reducer"),
    ("b = f32[] get-tuple-element(a), index=0", "has no element 0"),
    ("b = f32[] call(a, z), to_apply=add", "differs from parameter x"),
    ("b = f32[4,8] call(a), to_apply=e", "which is a cycle"),
    ("b = f32[] parameter(2)", "where 1 should be next"),
    ("b = f32[] negate(c)\n  c = f32[] negate(z)", "scheduled before c"),
    ("b = f32[] abs(z), control-predecessors={c}\n  c = f32[] negate(z)", "scheduled before c"),
    (
        f"b = f32[8,8] all-gather(a), dimensions={{0}}, replica_groups={{{{0,1,2,3}}}}, {GLOBAL}",
        "give f32[16,8]",
    ),
    (f"b = f32[4,8] all-reduce(a), to_apply=add, replica_groups={{{{0,1}},{{1,2}}}}, {GLOBAL}", "two places"),
    (f"b = f32[4,8] all-reduce(a), to_apply=add, replica_groups=[1,8]<=[8], {GLOBAL}", "names device 7"),
    ("b = f32[4,8] all-reduce(a), to_apply=add, use_global_device_ids=true", "needs a channel_id"),
    (
        "b = f32[4,8] collective-permute(a), source_target_pairs={{0,1},{2,1}}",
        "twice as a source or as a target",
    ),
    ("b = f32[4,8] all-reduce-start(a), to_apply=add\n  c = f32[] negate(z)", "never finished"),
    ("b = f32[4,8] all-reduce-done(z)", "must finish its own start"),
]


@pytest.mark.parametrize(("line", "cause"), BROKEN)
def test_a_broken_module_is_refused_at_the_instruction(line, cause):
    with pytest.raises(HloError, match=re.escape(cause)) as caught:
        verify(parse(f"{HEAD}  {line}\n}}\n"))
    assert (caught.value.line, caught.value.column) == (10, 3)


def test_a_send_needs_a_channel_of_its_own():
    lines = """  t = token[] after-all()
  s = (f32[], u32[], token[]) send(z, t), channel_id=1
  d = token[] send-done(s), channel_id=1
  r = f32[] all-reduce(z), to_apply=add, channel_id=1
}"""
    with pytest.raises(HloError, match="shares channel 1 with the send s"):
        verify(parse(HEAD + lines))


def test_compiled_modules_may_mix_float_widths():
    verify(parse(HEAD + "  b = bf16[4,8] convert(a)\n  c = bf16[4,8] add(a, b)\n}"))


def test_calls_can_only_nest_so_deep():
    def nested(depth):
        calls = (f"c{i} {{ ROOT r = f32[] call(), to_apply=c{i - 1} }}" for i in range(1, depth + 1))
        return parse("\n".join(["c0 { ROOT r = f32[] constant(0) }", *calls]))

    verify(nested(64))
    with pytest.raises(HloError, match="more than 64 calls deep"):
        verify(nested(2000))
