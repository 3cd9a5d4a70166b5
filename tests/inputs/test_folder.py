import gzip
import os
import subprocess
import sys

import pytest

import hlotool
from hlotool.inputs import machine


def write(folder, name, *, lines=0, size=1):
    """A module that records which file it is in."""
    text = (
        f'HloModule m\nENTRY e {{\n  ROOT a = f32[{size}] parameter(0), metadata={{op_name="{name}"}}\n}}\n'
    )
    data = (text + "\n" * lines).encode()
    (folder / name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)


@pytest.fixture
def folder(tmp_path):
    for stage in (
        "before_optimizations.txt",
        "0003.spmd.after_dce.before_spmd-partitioning.txt",
        "0004.spmd.after_spmd-partitioning.before_inliner.txt",
        "0005.copy-insertion.after_adding_special-case_copies.txt",
        "after_optimizations.txt",
        "after_optimizations_before_buffer_assignment.txt",
    ):
        write(tmp_path, f"module_0012.jit_step.cl_1.{stage}", size=1000)
    write(tmp_path, "module_0012.jit_step.cl_1.after_optimizations-buffer-assignment.txt", lines=9000)
    write(tmp_path, "1700000000.module_0020.IrToHlo.1234.before_optimizations.txt", lines=5000, size=2)
    write(tmp_path, "1700000000.module_0020.IrToHlo.1234.sm_9.0_gpu_after_optimizations.txt.gz")
    write(tmp_path, "module_0000.jit_step_init.0001.a.after_b.before_c.txt")
    write(tmp_path, "module_0000.jit_step_init.0010.a.after_c.before_d.txt")
    return tmp_path


@pytest.mark.parametrize(
    ("choice", "file"),
    [
        (None, "jit_step.cl_1.after_optimizations.txt"),
        ("jit_step", "jit_step.cl_1.after_optimizations.txt"),
        (0, "0010.a.after_c.before_d.txt"),
        ("init", "0010.a.after_c.before_d.txt"),
        ("module_0020", "sm_9.0_gpu_after_optimizations.txt.gz"),
        ("IrToHlo.1234:before_optimizations", "1234.before_optimizations.txt"),
        ("before_optimizations", "jit_step.cl_1.before_optimizations.txt"),
        ("after_spmd", "after_spmd-partitioning.before_inliner.txt"),
        ("12:0003", "before_spmd-partitioning.txt"),
    ],
)
def test_which_file_is_taken(folder, choice, file):
    assert hlotool.load(folder, module=choice).source.endswith(file)


def test_the_choice_is_told(folder):
    note = hlotool.load(folder).notes[0]
    assert (
        "after_optimizations, the final stage of the one with the most work of the folder's 3 modules: 12 (jit_step)"
        in note
    )


@pytest.mark.parametrize(
    ("choice", "offer"), [("nothing", r"12 \(jit_step\)"), ("12:late", "before_optimizations")]
)
def test_a_wrong_choice_lists_the_right_ones(folder, choice, offer):
    with pytest.raises(hlotool.HloError, match=offer):
        hlotool.load(folder, module=choice)


def test_the_step_is_taken_and_not_its_longer_initialisation(tmp_path):
    import jax

    def init(key):
        return jax.random.normal(key, (256, 256))

    def step(w, x):
        return jax.numpy.tanh(x @ w)

    options = {"xla_dump_to": str(tmp_path), "xla_dump_hlo_pass_re": ".*"}
    jax.jit(init).lower(jax.random.key(0)).compile(options)
    jax.jit(step).lower(*(jax.ShapeDtypeStruct((n, 256), "float32") for n in (256, 1))).compile(options)
    assert "jit_init" in max(tmp_path.glob("*after_optimizations.txt"), key=lambda f: f.stat().st_size).name
    module = hlotool.load(tmp_path)
    assert module.source.endswith("jit_step.cpu_after_optimizations.txt")
    assert "folder's 2 modules" in module.notes[0]


def test_a_loop_counts_for_each_of_its_trips(tmp_path, faults):
    looped = (faults / "scan_counted_once.pre.hlo").read_text()  # 12 matmuls of 2**26 products
    once = "HloModule once\nENTRY e {\n  a = f32[512,512] parameter(0)\n  ROOT d = f32[512,512] dot(a, a), lhs_contracting_dims={1}, rhs_contracting_dims={0}\n}"
    (tmp_path / "looped.hlo").write_text(looped)
    (tmp_path / "once.hlo").write_text(once + "\n" * 9000)
    assert hlotool.load(tmp_path).source.endswith("looped.hlo")


def test_a_real_tpu_folder(forms):
    module = hlotool.load(forms / "dump_tpu")
    assert module.source.endswith("after_codegen.txt")
    assert module.hints == {"chip": "v5e", "topology": "2x2"}
    assert "window_config" in str(module)

    earlier = hlotool.load(forms / "dump_tpu", module="after_optimizations")
    assert "lacks the compiler's tile choices" in earlier.notes[-1]
    assert hlotool.load(module.source).hints == module.hints


def test_a_real_cpu_folder(forms):
    module = hlotool.load(forms / "dump_cpu")
    assert module.source.endswith("cpu_after_optimizations.txt")
    assert module.hints == {}


def test_dumps_in_a_subfolder_or_under_other_names(tmp_path):
    with pytest.raises(hlotool.HloError, match="holds no HLO dump"):
        hlotool.load(tmp_path)
    (tmp_path / "run").mkdir()
    write(tmp_path / "run", "mine.gz")
    assert hlotool.load(tmp_path).source.endswith("mine.gz")
    write(tmp_path / "run", "module_0001.f.before_optimizations.txt")
    assert hlotool.load(tmp_path).source.endswith("before_optimizations.txt")


def test_a_compiler_option_overrules_the_flag(folder):
    (folder / "module_0012.jit_step.cl_1.flagfile").write_text("--xla_tpu_scoped_vmem_limit_kib=100\n")
    assert hlotool.load(folder).hints == {"vmem_limit": "100KiB"}
    (folder / "module_0012.jit_step.cl_1.tpu_comp_env.txt").write_text(
        "xla_tpu_scoped_vmem_limit_kib: 98304\n"
    )
    assert hlotool.load(folder).hints == {"vmem_limit": "98304KiB"}


def test_an_unknown_chip_gives_no_hints():
    assert machine.hints_in_target_arguments("tpu_topology_args {\n version: TPU_VERSION_NEXT\n}") == {}


COMPILE = """
import sys
import jax
from jax.experimental import topologies

for folder, name, slices in zip(*[iter(sys.argv[1:])] * 3):
    devices = topologies.get_topology_desc(name, "tpu", num_slices=int(slices)).devices
    sharding = jax.NamedSharding(jax.sharding.Mesh(devices, "x"), jax.P("x"))
    array = jax.ShapeDtypeStruct((256, 128), "float32", sharding=sharding)
    options = {"xla_dump_to": folder, "xla_tpu_scoped_vmem_limit_kib": 12000}
    jax.jit(lambda a: a * 2).lower(array).compile(compiler_options=options)
"""


@pytest.mark.tpu
def test_the_folders_that_libtpu_writes_for_each_chip(tmp_path):
    machines = [
        ("v2:2x2", {"chip": "v2", "topology": "2x2"}),
        ("v3:2x2", {"chip": "v3", "topology": "2x2"}),
        ("v4:2x2x1", {"chip": "v4", "topology": "2x2x1"}),
        ("v5e:2x4", {"chip": "v5e", "topology": "2x4"}),
        ("v5p:2x2x4", {"chip": "v5p", "topology": "2x2x4"}),
        ("v6e:4x4", {"chip": "v6e", "topology": "4x4", "slices": "2"}),
        ("tpu7x:2x2x2", {"chip": "7x", "topology": "2x2x2"}),
    ]
    arguments = [
        word
        for name, hints in machines
        for word in (tmp_path / hints["chip"], name, hints.get("slices", "1"))
    ]
    offline = {
        "TPU_SKIP_MDS_QUERY": "1",
        "JAX_PLATFORMS": "cpu",
        "TPU_WORKER_HOSTNAMES": "localhost",
        "TPU_WORKER_ID": "0",
        "TPU_ACCELERATOR_TYPE": "v5litepod-4",
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    }
    subprocess.run(
        [sys.executable, "-c", COMPILE, *arguments], env=os.environ | offline, check=True, timeout=300
    )
    for _, hints in machines:
        assert hlotool.load(tmp_path / hints["chip"]).hints == hints | {"vmem_limit": "12000KiB"}


def test_flags_that_change_a_default_are_read(folder):
    (folder / "module_0012.jit_step.cl_1.flagfile").write_text(
        "--xla_enable_async_all_gather='true'\n--xla_enable_async_all_reduce='false'\n--xla_other=1\n"
        "--xla_tpu_scheduler_percent_shared_memory_limit=100\n"
    )
    (folder / "module_0012.jit_step.cl_1.tpu_comp_env.txt").write_text(
        "xla_tpu_scheduler_percent_shared_memory_limit: 95\nxla_tpu_spmd_rng_bit_generator_unsafe: true\n"
    )
    assert hlotool.estimate(hlotool.load(folder)).to_dict()["flags"] == {
        "xla_enable_async_all_gather": "true",
        "xla_tpu_spmd_rng_bit_generator_unsafe": "true",
    }
