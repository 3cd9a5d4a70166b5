"""Nothing depends on what a chip is called."""

import ast
from pathlib import Path

import pytest

import hlotool
from hlotool.machine.chip import CHIP_NAMES, chip_of_device_kind, find_chip, load_chip
from hlotool.machine.flags import collective_flags, safe_driver
from hlotool.machine.machine import resolve_machine
from hlotool.machine.options import COLLECTIVE_MODES
from hlotool.machine.placement import places
from hlotool.xla.target import Target

TWO_AXES = """HloModule step, num_partitions=8
add { x = f32[] parameter(0)  y = f32[] parameter(1)  ROOT s = f32[] add(x, y) }
ENTRY main {
  a = f32[2048,2048] parameter(0)
  d = f32[2048,2048] dot(a, a), lhs_contracting_dims={1}, rhs_contracting_dims={0}
  r = f32[2048,2048] all-reduce(d), to_apply=add, replica_groups=[2,4]<=[8], channel_id=1, use_global_device_ids=true
  ROOT g = f32[4096,2048] all-gather(r), dimensions={0}, replica_groups=[4,2]<=[2,4]T(1,0), channel_id=2, use_global_device_ids=true
}"""


@pytest.fixture(params=CHIP_NAMES)
def twins(request, tmp_path):
    path = tmp_path / "twin.toml"
    path.write_text(f'format = 1\nbase = "{request.param}"\nname = "twin"\n')
    return load_chip(request.param), load_chip(path)


@pytest.mark.parametrize("is_hinted", [False, True])
def test_a_renamed_chip_has_its_bases_report(twins, is_hinted):
    module = hlotool.parse(TWO_AXES)
    if is_hinted:
        module.hints |= {"chip": twins[0].name, "vmem_limit": "8MiB"}
    base, twin = (hlotool.estimate(module, chip=chip).to_dict() for chip in twins)
    assert len(twin["assumptions"]) == len(base["assumptions"])
    assert twin | {"chip": base["chip"], "assumptions": base["assumptions"]} == base


def test_a_renamed_chip_is_placed_compiled_and_advised_as_its_base(twins):
    def treatment(chip):
        machines = [resolve_machine(devices, chip=chip) for devices in (4, 8, 16, 32, 64)]
        target = Target(chip, machines[1].topology, 1, 8)
        return (
            [places(machine) for machine in machines],
            [collective_flags(mode, chip) for mode in COLLECTIVE_MODES],
            safe_driver(chip),
            (target.device_kind, target.cores_per_device, target.places()),
            chip.libtpu_name and target.libtpu_arguments(),
        )

    assert treatment(twins[1]) == treatment(twins[0])


@pytest.mark.parametrize("name", CHIP_NAMES)
def test_each_of_a_chips_names_leads_to_it(name):
    chip = load_chip(name)
    found = [*map(load_chip, chip.aliases), *map(chip_of_device_kind, chip.device_kinds)]
    found += [
        find_chip(lambda known, v=version: v in known.libtpu_versions) for version in chip.libtpu_versions
    ]
    assert set(found) == {chip}


def test_the_source_names_only_the_default_chip():
    sources = Path(hlotool.__file__).parent.rglob("*.py")
    named = [
        (path.name, node.value)
        for path in sources
        if any(f'"{name}"' in path.read_text() for name in CHIP_NAMES)
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Constant) and node.value in CHIP_NAMES
    ]
    assert named == [("machine.py", "7x")]
