import pytest

from hlotool import HloError
from hlotool.machine.machine import resolve_machine


@pytest.mark.parametrize(
    ("chip", "topology", "machine", "devices"),
    [
        ("v5p-128", None, "v5p 4x4x4", 64),
        ("tpu7x-384", None, "7x 4x4x12", 384),
        ("v5litepod-16", None, "v5e 4x4", 16),
        ("V6E-256", None, "v6e 16x16", 256),
        ("v5e-16", "2x8", "v5e 2x8", 16),
        ("TPU v6 lite", "8", "v6e 2x4", 8),
        ("v5e:2x8", None, "v5e 2x8", 16),
        ("tpu7x-2x2x1", None, "7x 2x2x1", 8),
        ("v6e", "(2, 4)", "v6e 2x4", 8),
        ("v5p", 64, "v5p 4x4x4", 64),
        ("v5p", "384", "v5p 4x8x12", 384),
    ],
)
def test_slices_by_their_usual_names(chip, topology, machine, devices):
    found = resolve_machine(None, chip=chip, topology=topology)
    assert (str(found), found.devices) == (machine, devices)


@pytest.mark.parametrize(
    ("chip", "topology", "message"),
    [("v5p-7", None, "counts cores"), ("v5p-128", "2x2x1", "has 64 chips"), ("v9-8", None, "unknown chip")],
)
def test_a_slice_that_does_not_exist(chip, topology, message):
    with pytest.raises(HloError, match=message):
        resolve_machine(None, chip=chip, topology=topology)
