import pytest

from hlotool.analysis.divergence import Divergence
from tests.fixtures.texts import module_of

ALL = "replica_groups={{0,1,2,3}}, channel_id=1, use_global_device_ids=true, to_apply=sum"
PAIRS = ALL.replace("0,1,2,3", "0,1},{2,3")
OWN = "f32[] parameter(1)"
OTHERS = """
own_id {
  ROOT n = f32[] convert(u32[] partition-id())
}
step {
  s = (f32[], f32[]) parameter(0)
  i = f32[] get-tuple-element(s), index=0
  n = f32[] get-tuple-element(s), index=1
  ROOT t = (f32[], f32[]) tuple(f32[] add(i, f32[] constant(1)), n)
}
test {
  s = (f32[], f32[]) parameter(0)
  i = f32[] get-tuple-element(s), index=0
  n = f32[] get-tuple-element(s), index=1
  ROOT more = pred[] compare(i, n), direction=LT
}
inner {
  x = f32[] parameter(0)
  ROOT y = f32[] INNER
}
taken {
  x = f32[] parameter(0)
  ROOT y = f32[] call(x), to_apply=inner
}
skipped {
  ROOT x = f32[] parameter(0)
}"""


def counted_up_to(bound):
    return f"""first = (f32[], f32[]) tuple(f32[] constant(0), {bound})
        last = (f32[], f32[]) while(first), condition=test, body=step
        v = f32[] get-tuple-element(last), index=0"""


def all_arrive(value, inner="negate(x)", **options):
    """At a call inside a branch that is taken where `v` is positive."""
    entry = f"""x = f32[] parameter(0)
        {value}
        p = pred[] compare(v, f32[] constant(0)), direction=GT
        ROOT r = f32[] conditional(p, x, x), true_computation=taken, false_computation=skipped"""
    module = module_of(entry, OTHERS.replace("INNER", inner), **(options or {"devices": 4}))
    return Divergence(module).all_arrive(module.computation("inner"))


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (f"v = {OWN}", False),
        (f"v = {OWN}, sharding={{replicated}}", True),
        ("v = f32[] convert(u32[] partition-id())", False),
        ("v = f32[] convert(u32[] divide(u32[] partition-id(), u32[] constant(4)))", True),
        ("v = f32[] call(), to_apply=own_id", False),
        ("v = f32[] fusion(), kind=kLoop, calls=own_id", False),
        (f"v = f32[] all-reduce({OWN}), {ALL}", True),
        (f"v = f32[] all-reduce({OWN}), {PAIRS}", False),
        (f"s = f32[] all-reduce-start({OWN}), {ALL}\nv = f32[] all-reduce-done(s)", True),
        ("v = f32[] collective-permute(f32[] constant(1)), channel_id=1, source_target_pairs={{0,1}}", False),
        ("v = f32[] rng(f32[] constant(-1), f32[] constant(1)), distribution=rng_uniform", False),
        ('v = f32[] custom-call(), custom_call_target="clock", custom_call_has_side_effect=true', False),
        (counted_up_to(OWN), False),
        (counted_up_to("f32[] constant(3)"), True),
    ],
)
def test_all_arrive_only_where_they_hold_the_same_condition(value, expected):
    assert all_arrive(value) == expected


@pytest.mark.parametrize(("groups", "expected"), [(ALL, True), (PAIRS, False)])
def test_a_collective_that_is_there_already_shows_that_its_group_arrives(groups, expected):
    assert all_arrive(f"v = {OWN}", f"all-reduce(x), {groups}") == expected


def test_replicas_each_have_their_own_arguments_and_ids():
    assert not all_arrive(f"v = {OWN}, sharding={{replicated}}", header=", replica_count=4")
    assert not all_arrive("v = f32[] convert(u32[] replica-id())", header=", replica_count=4")
    uncounted = "all-reduce(x), replica_groups={{0,1},{2,3}}, to_apply=sum"
    assert not all_arrive("v = f32[] convert(u32[] replica-id())", uncounted, header="")
