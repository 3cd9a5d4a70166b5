from dataclasses import replace

import pytest

from hlotool import HloError
from hlotool.machine.chip import load_chip
from hlotool.machine.flags import flags_for_collectives
from hlotool.xla.target import Target
from hlotool.xla.worker import run_in_child

TARGETS = [
    Target(load_chip("v3"), (4, 2), 1, 16),
    Target(load_chip("v4"), (2, 2, 2), 1, 8),
    Target(load_chip("v5e"), (1, 1), 1, 1),
    Target(load_chip("v5p"), (2, 2, 4), 1, 16),
    Target(load_chip("v6e"), (2, 4), 2, 16),
    Target(load_chip("7x"), (1, 1, 1), 1, 2),
    Target(load_chip("7x"), (2, 2, 1), 1, 8),
]

DESCRIBE = """[
    [
        (d.device_kind, d.num_cores, (getattr(d, "slice_index", 0), tuple(d.coords), d.core_on_chip))
        for d in sorted(
            __import__("hlotool.xla.compiler", fromlist="_").tpu_devices(target), key=lambda d: d.id
        )
    ]
    for target in targets
]"""


@pytest.mark.tpu
def test_our_devices_are_libtpus():
    actual = run_in_child(eval, DESCRIBE, {"targets": TARGETS}, doing="describing")
    assert actual == [[(t.device_kind, t.cores_per_device, p) for p in t.places()] for t in TARGETS]


def test_a_chip_of_the_users_own_cant_be_compiled_for():
    with pytest.raises(HloError, match="partitioned stage"):
        Target(replace(load_chip("v6e"), libtpu_name=""), (2, 2), 1, 4).libtpu_arguments()


@pytest.mark.parametrize("chip", ["v4", "v5e", "v5p", "v6e", "7x"])
def test_reductions_are_fused_only_where_that_is_safe(chip):
    flags = flags_for_collectives("fused", load_chip(chip))
    assert flags["xla_tpu_enable_async_collective_fusion_fuse_all_gather"]
    assert any(value for name, value in flags.items() if "reduce" in name) == (chip == "v5e")
