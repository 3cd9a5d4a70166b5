import tomllib

import pytest

import hlotool
from hlotool import HloError
from hlotool.machine.chip import CHIP_FOLDER, load_chip
from hlotool.machine.machine import resolve_machine
from tests.fixtures.hlo_text import matmul, seconds


@pytest.mark.parametrize(
    ("devices", "chip", "machine"),
    [
        (1, None, "7x 1x1x1"),
        (8, None, "7x 2x2x1"),
        (512, None, "7x 4x8x8"),
        (3, "7x", "7x 2x1x1"),
        (4, "v5p", "v5p 2x2x1"),
        (8, "v6e", "v6e 2x4"),
        (8, "v3", "v3 2x2"),
        (512, "v6e", "2 slices of v6e 16x16"),
    ],
)
def test_a_topology_is_found_for_the_device_count(devices, chip, machine):
    found = resolve_machine(devices, chip=chip)
    assert (str(found), found.devices, found.chip_is_assumed) == (machine, devices, chip is None)


def test_megacore_unless_there_is_a_device_for_each_core():
    joined, split = (resolve_machine(devices, chip="v4", topology="2x2x1") for devices in (4, 8))
    assert (joined.peak_flops, split.peak_flops) == (275e12, 137.5e12)


def test_a_module_may_be_for_one_slice_or_for_all():
    assert [resolve_machine(n, chip="v6e", topology="2x2", slices=2).devices for n in (4, 8)] == [8, 8]


def test_a_vmem_limit_above_the_chips_is_clamped_with_a_note():
    machine = resolve_machine(1, chip="v5p", vmem_limit="98304KiB")
    assert machine.vmem_limit == 64 << 20
    assert "clamped to 64 MiB" in machine.assumptions[0]


def test_the_limit_defaults_to_what_the_dump_records(samples):
    text = str(hlotool.load(samples / "dumps/mlp.compiled.hlo.xz"))
    stated = '"scoped_memory_configs":[{"memory_space":"1","offset":"0","size":"25165824"}]'
    module = hlotool.parse(text.replace('"scoped_memory_configs":[]', stated))
    assert hlotool.estimate(module).machine.vmem_limit == 24 << 20
    assert hlotool.estimate(module, vmem_limit="8MiB").machine.vmem_limit == 8 << 20


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"chip": "v9"}, "unknown chip 'v9'"),
        ({"chip": "v6e", "topology": "4x4"}, "for 4 devices, but v6e 4x4 has 16"),
        ({"chip": "v6e", "topology": "1x2x2"}, "wired in 2 dimensions"),
        ({"chip": "v6e", "topology": "32x32"}, "more than the 256 chips"),
        ({"topology": "2x0"}, "not a topology"),
        ({"mesh": "3,2"}, "has 6 devices"),
        ({"slices": 0}, "at least 1"),
        ({"vmem_limit": "64"}, "not a VMEM limit"),
        ({"chip": "v5e", "collectives": "sparsecore"}, "no SparseCores"),
        ({"chip": "7x", "collectives": "coprocessor"}, "needs a megacore"),
    ],
)
def test_a_machine_that_cannot_be_is_refused(options, cause):
    with pytest.raises(HloError, match=cause):
        resolve_machine(4, **options)


@pytest.mark.parametrize("path", sorted(CHIP_FOLDER.glob("*.toml")), ids=lambda path: path.stem)
def test_every_figure_names_its_source(path):
    figures = tomllib.loads(path.read_text())
    assert figures.pop("format") == 1
    figures.pop("base", None)
    assert [name for name, figure in figures.items() if not figure["source"]] == []


def test_a_user_can_bring_a_chip(tmp_path):
    path = tmp_path / "next.toml"
    path.write_text(
        'format = 1\nbase = "v6e"\npeak_bf16_flops = 459e12\nhbm_bytes = { value = 64e9, source = "a guess" }\n'
    )
    module = matmul(8192, 8192, 8192)
    result = hlotool.estimate(module, chip=path)
    assert (result.chip, result.machine.hbm_bytes) == ("next", 64 * 10**9)
    assert result.step_seconds == pytest.approx(2 * seconds(module, chip="v6e"), rel=0.1)
    assert any("No measured step" in sentence for sentence in result.assumptions)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('base = "v6e"', "format 1"),
        ("format = 2", "format 1"),
        ("format = 1", "lacks cores"),
        ('format = 1\nbase = "v9"', "base must be one of"),
        ('format = 1\nbase = "v6e"\nhbm_speed = 1', "not a figure"),
        ('format = 1\nbase = "v6e"\nhbm_bandwidth = 0', "above zero"),
        ('format = 1\nbase = "v6e"\nhbm_bandwidth = "fast"', "a number"),
        ('format = 1\nbase = "v6e"\nmxu_efficiency = 90', "at most 1"),
        ('format = 1\nbase = "v6e"\nrings = { 2x2 = [0, 1, 1, 2] }', "each device once"),
        ('format = 1\nbase = "v6e"\ndevice_kinds = []', "one name or more"),
        ("{", "can't be read"),
    ],
)
def test_a_bad_chip_file_is_refused(tmp_path, text, cause):
    (tmp_path / "chip.toml").write_text(text)
    with pytest.raises(HloError, match=cause):
        load_chip(tmp_path / "chip.toml")
