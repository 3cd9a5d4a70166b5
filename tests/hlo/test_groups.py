import pytest

from hlotool.hlo import parse
from hlotool.hlo.groups import device_groups, parse_groups


@pytest.mark.parametrize(
    ("text", "groups"),
    [
        ("{}", ()),
        ("{{0, 2}, {1,3}}", ((0, 2), (1, 3))),
        ("[2,2]<=[4]", ((0, 1), (2, 3))),
        ("[3,2]<=[2,3]T(1,0)", ((0, 3), (1, 4), (2, 5))),
        ("mesh['a'=2,'b'=3] {'a'}", ((0, 3), (1, 4), (2, 5))),
        ("mesh['a'=2,'b'=2] {'b','a'}", ((0, 2, 1, 3),)),
        ("mesh['a'=4,'b'=1] {'b'}", ((0,), (1,), (2,), (3,))),
        ("mesh['a'=2,'b'=2], device_ids=(3,2,1,0) {'b'}", ((3, 2), (1, 0))),
        ("mesh['a'=2,'b'=2], device_ids=([2,2]T(1,0)) {'b'}", ((0, 2), (1, 3))),
        ("mesh['a'=8] {'a':(2)2}", ((0, 2), (1, 3), (4, 6), (5, 7))),
    ],
)
def test_every_form_of_replica_groups(text, groups):
    assert parse_groups(text) == groups


@pytest.mark.parametrize("text", ["[2,2]<=[5]", "[1,4]<=[4]T(1)", "[1,99999999999]<=[99999999999]", "{{a}}"])
def test_malformed_groups(text):
    with pytest.raises(ValueError, match=r"its? "):
        parse_groups(text)


@pytest.mark.parametrize(
    ("op", "groups"),
    [
        ("all-reduce(a)", ((0, 2), (1, 3))),
        ("all-reduce(a), channel_id=1", ((0, 1, 2, 3),)),
        ("all-reduce(a), channel_id=1, replica_groups={{1,0}}", ((2, 3, 0, 1),)),
        ("all-reduce(a), channel_id=1, replica_groups={{0},{1}}", ((0, 1), (2, 3))),
        (
            "all-reduce(a), channel_id=1, replica_groups={{0,3},{1,2}}, use_global_device_ids=true",
            ((0, 3), (1, 2)),
        ),
        ("all-to-all(a), channel_id=1, replica_groups={{1,0}}", ((1, 0), (3, 2))),
        ("collective-permute(a), source_target_pairs={{0,1}}", ((0, 2), (1, 3))),
    ],
)
def test_ids_count_replicas_partitions_or_devices(op, groups):
    text = f"HloModule m, replica_count=2, num_partitions=2\ne {{ a = f32[2] parameter(0) r = f32[2] {op} }}"
    assert device_groups(parse(text).entry.root) == groups
