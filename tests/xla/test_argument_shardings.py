import pytest

from hlotool.xla.argument_shardings import with_argument_shardings


def entry(attributes):
    return f"HloModule m\nENTRY e {{\n  x = f32[8,8] parameter(0){attributes}, metadata={{}}\n}}"


@pytest.mark.parametrize(
    ("given", "kept"),
    [
        ("{mesh['d'=2,'f'=4], [{'d', 'f'}, {}]}", "{devices=[8,1]<=[2,4]T(0,1)}"),
        ("{mesh['d'=2,'f'=4], [{}, {'f'}]}", "{devices=[1,4,2]<=[2,4]T(1,0) last_tile_dim_replicate}"),
        ("{mesh[], replicated}", "{replicated}"),
        ("{devices=[8,1]<=[8]}", "{devices=[8,1]<=[8]}"),
        ("{mesh['d'=8], [{'d':(1)2}, {}]}", None),
        ("{mesh['d'=2, device_ids=(1,0)], [{'d'}, {}]}", None),
    ],
)
def test_a_sharding_is_kept_by_device_or_not_at_all(given, kept):
    result = with_argument_shardings(entry(""), entry(f", sharding={given}"))
    assert result == entry(f", sharding={kept}" if kept else "")
