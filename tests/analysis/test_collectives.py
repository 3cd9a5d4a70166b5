import pytest

from hlotool.analysis.asynchronous import done_of, start_of
from hlotool.analysis.collectives import collectives_in
from hlotool.hlo import parse

A, STATE = "f32[8]", "((f32[8]), f32[8])"
OVER = "channel_id=1, replica_groups={{0,1},{2,3}}, use_global_device_ids=true, to_apply=sum"
TEXT = f"""HloModule m, num_partitions=4
sum {{ x = f32[] parameter(0) y = f32[] parameter(1) ROOT s = add(x, y) }}
wrapped {{ p = {A} parameter(0) ROOT r = all-reduce(p), {OVER} }}
scattering {{
  p = {A} parameter(0) r = all-reduce(p), {OVER}
  ROOT s = dynamic-slice(r, u32[] partition-id()), dynamic_slice_sizes={{4}}
}}
opening {{
  p = {A} parameter(0) r = all-reduce(p), {OVER}
  ROOT m = ({A}) custom-call(r), custom_call_target="AsyncCollectiveStart"
}}
stepping {{ p = {A} parameter(0) r = all-reduce(p), {OVER} ROOT t = tuple(r, p) }}
closing {{
  p = {A} parameter(0) r = all-reduce(p), {OVER}
  ROOT m = {A} custom-call(p, r), custom_call_target="AsyncCollectiveDone"
}}
ENTRY e {{
  a = {A} parameter(0)
  plain = all-reduce(a), {OVER}
  start = {A} all-reduce-start(a), {OVER}
  done = {A} all-reduce-done(start)
  launch = {STATE} async-start(a), calls=wrapped
  update = {STATE} async-update(launch)
  finish = {A} async-done(update)
  scatter = fusion(a), kind=kCustom, calls=scattering
  opened = fusion(a), kind=kCustom, calls=opening
  shard = get-tuple-element(opened), index=0
  step = fusion(shard), kind=kOutput, calls=stepping
  passed = get-tuple-element(step), index=1
  closed = fusion(passed), kind=kCustom, calls=closing
  ROOT unfinished = {A} all-reduce-start(a), {OVER}
}}"""
ENTRY = parse(TEXT).entry


@pytest.mark.parametrize(
    ("start", "done", "kind"),
    [
        ("plain", "plain", "all-reduce"),
        ("start", "done", "all-reduce"),
        ("launch", "finish", "all-reduce"),
        ("scatter", "scatter", "reduce-scatter"),
        ("opened", "closed", "all-reduce"),
        ("unfinished", "unfinished", "all-reduce"),
    ],
)
def test_every_form_gives_one_view(start, done, kind):
    (collective,) = collectives_in(ENTRY[start])
    assert (collective.kind, collective.groups, collective.operand_bytes) == (kind, ((0, 1), (2, 3)), 32)
    assert (collective.start.name, collective.done.name) == (start, done)
    ends = (None, None) if start == done else (ENTRY[start], ENTRY[done])
    assert (start_of(ENTRY[done]), done_of(ENTRY[start])) == ends


@pytest.mark.parametrize("name", ["a", "done", "update", "finish"])
def test_the_rest_of_a_transfer_is_no_collective(name):
    assert collectives_in(ENTRY[name]) == []
