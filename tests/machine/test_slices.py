"""Which slices exist, and where JAX puts devices on them."""

import math
from itertools import product
from types import SimpleNamespace

import pytest
from jax.experimental import mesh_utils

import hlotool
from hlotool.machine.chip import load_chip
from hlotool.machine.machine import resolve_machine
from hlotool.machine.placement import places

KINDS = {"v3": "TPU v3", "v5p": "TPU v5p", "v6e": "TPU v6 lite", "7x": "TPU7x"}
SLICES = [
    "v3 2x2",
    "v3 4x4",
    "v6e 2x2",
    "v6e 2x4",
    "v6e 4x4",
    "v6e 8x8",
    "v5p 4x4x8",
    "7x 2x2x2",
    "7x 2x4x4",
    "7x 4x4x4",
    "7x 4x4x8",
]


def meshes(devices):
    sizes = [n for n in range(2, devices + 1) if devices % n == 0]
    return [mesh for axes in (1, 2, 3) for mesh in product(sizes, repeat=axes) if math.prod(mesh) == devices]


@pytest.mark.parametrize("chip_and_topology", [*SLICES, "v5p 2x2x2"])
def test_devices_are_placed_as_the_installed_jax_places_them(chip_and_topology):
    chip, topology = chip_and_topology.split()
    for mesh in meshes(resolve_machine(None, chip=chip, topology=topology).devices):
        machine = resolve_machine(None, chip=chip, topology=topology, mesh=mesh)
        ours = [(*place[:-1], 0)[:3] + place[-1:] for place in places(machine)]
        numbered = sorted(ours, key=lambda place: (place[2], place[1], place[0], place[3]))
        devices = [
            SimpleNamespace(
                id=i,
                coords=p[:3],
                core_on_chip=p[3],
                device_kind=KINDS[chip],
                platform="tpu",
                process_index=0,
            )
            for i, p in enumerate(numbered)
        ]
        theirs = mesh_utils.create_device_mesh(mesh, devices, allow_split_physical_axes=True).ravel()
        assert ours == [(*device.coords, device.core_on_chip) for device in theirs], mesh


@pytest.mark.parametrize(
    ("chip", "topology", "nearest"),
    [
        ("v6e", "3x5", "2x4 and 4x4"),
        ("7x", "2x1x1", "1x1x1 and 2x2x1"),
        ("v5p", "4x6x8", "4x4x12"),
        ("v5p", "16x20x28", "16x16x24"),
    ],
)
def test_a_slice_that_is_not_offered_gets_a_note(chip, topology, nearest):
    (note,) = resolve_machine(None, chip=chip, topology=topology).assumptions
    assert f"no {chip} slice of {topology}" in note
    assert note.endswith(f"Nearest: {nearest}.")


@pytest.mark.parametrize(
    "machine", ["v6e 16x8", "v5p 1x1x1", "v5p 192", "7x 16x24x24", "v4 2x4x4", "8t 3x5x7"]
)
def test_other_slices_get_none(machine):
    chip, topology = machine.split()
    assert resolve_machine(None, chip=chip, topology=topology).assumptions == ()


@pytest.mark.parametrize("chip", ["8i", "8t"])
def test_the_newest_chips_are_marked_unmeasured(samples, chip):
    said = " ".join(
        hlotool.estimate(hlotool.load(samples / "dumps/mlp.partitioned.hlo.xz"), chip=chip).assumptions
    )
    assert f"No measured step checks the model of {chip}" in said
    assert ("Boardfly" in said) == (chip == "8i")
    assert load_chip(f"TPU{chip}").measured == ()


@pytest.mark.parametrize(
    ("line", "unit"),
    [
        ("hbm_bandwidth = 2400", "bytes a second"),
        ('link_bandwidth = "90 GB/s"', "bytes a second"),
        ("peak_bf16_flops = 918", "FLOP a second"),
        ("hbm_bytes = 32", "bytes"),
        ("clock_hz = 1.75", "hertz"),
        ("hop_seconds = 1", "seconds"),
    ],
)
def test_a_figure_in_another_unit_is_refused(tmp_path, line, unit):
    path = tmp_path / "mine.toml"
    path.write_text(f'format = 1\nbase = "v6e"\n{line}\n')
    with pytest.raises(hlotool.HloError, match=f"{line.split()[0]} must be .* {unit} "):
        load_chip(path)
