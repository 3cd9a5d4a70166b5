"""Small modules for four devices, written out whole."""

import hlotool

GROUPS = "replica_groups={{0,1},{2,3}}, use_global_device_ids=true"
STATE = "(s32[], f32[4,8], f32[4,8])"
_ADD = "sum { a = f32[] parameter(0)\n b = f32[] parameter(1)\n ROOT s = f32[] add(a, b) }"


def module_of(entry, others="", header="num_partitions=4"):
    return hlotool.parse(f"HloModule m, {header}\n{_ADD}\n{others}\nENTRY main_spmd {{ {entry} }}")


def loop_parts(name, work, trips=3):
    """`work` makes `NAME.y` from the changing `NAME.x` and the invariant `NAME.w`. `@` stands for `NAME.`."""
    return f"""
    @test {{ @t = {STATE} parameter(0)
      @n = s32[] get-tuple-element(@t), index=0
      @end = s32[] constant({trips})
      ROOT @less = pred[] compare(@n, @end), direction=LT }}
    @body {{ @s = {STATE} parameter(0)
      @i = s32[] get-tuple-element(@s), index=0
      @x = f32[4,8] get-tuple-element(@s), index=1
      @w = f32[4,8] get-tuple-element(@s), index=2
      @one = s32[] constant(1)
      @j = s32[] add(@i, @one)
      {work}
      ROOT @r = {STATE} tuple(@j, @y, @w) }}""".replace("@", f"{name}.")


def run_loop(name, x, w, result):
    return f"""
      {result}.zero = s32[] constant(0)
      {result}.first = {STATE} tuple({result}.zero, {x}, {w})
      {result}.loop = {STATE} while({result}.first), condition={name}.test, body={name}.body
      {result} = f32[4,8] get-tuple-element({result}.loop), index=1"""


ARGUMENTS = "x = f32[4,8] parameter(0)\n w = f32[4,8] parameter(1)\n"
GATHERED = f"""@half = f32[4,8] negate(@w)
      @g = f32[8,8] all-gather(@half), dimensions={{0}}, channel_id=1, {GROUPS}
      @y = f32[4,8] dot(@x, @g), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}"""
