import json

import pytest

import hlotool
from hlotool.machine.flags import vmem_limits

SUM = "sum { a = f32[] parameter(0)\n b = f32[] parameter(1)\n ROOT c = f32[] add(a, b) }"
DOT = "lhs_contracting_dims={1}, rhs_contracting_dims={0}"
RING = "channel_id=1, replica_groups={{0,1,2,3}}, use_global_device_ids=true"


def estimate(body, *, devices=1, before="", chip="v5e", **options):
    header = f"HloModule m, is_scheduled=true, num_partitions={devices}"
    return hlotool.estimate(
        hlotool.parse(f"{header}\n{before}\nENTRY main {{\n{body}\n}}"), chip=chip, **options
    )


def of_kind(result, kind):
    return [finding for finding in hlotool.findings(result) if finding.kind == kind]


def matmul(m, k, n, dtype="bf16", extra=""):
    return f"""x = {dtype}[{m},{k}] parameter(0)
        w = {dtype}[{k},{n}] parameter(1)
        y = {dtype}[{m},{n}] dot(x, w), {DOT}{extra}"""


def at(line, scope="jit(f)/layer"):
    return f', metadata={{op_name="{scope}/op" source_file="model.py" source_line={line}}}'


FAULTS = {
    "involuntary_remat": ("whole-gather", "all-gather.6", "8 MiB for a 2 MiB shard", "gen.py:35"),
    "exposed_all_gather": (
        "exposed-collective",
        "all-gather.6",
        "16 MiB, wholly exposed",
        "34.4 GFLOP",
    ),
    "surprise_all_gather": ("whole-gather", "all-gather.6", "4 KiB", "sort", "gen.py:37"),
    "padding_blowup": (
        "padding",
        "rows",
        "rows, f32[1048576,3], takes 512 MiB for 12 MiB",
        "points, f32[1048576,3], takes 16 MiB",
        "h, bf16[64,2,1024], takes 1 MiB for 256 KiB",
    ),
    "scoped_vmem_oom.pre": ("out-of-vmem", "pallas_call.1", "needs 64 MiB", "limit of 16 MiB"),
    "hbm_oom.pre": ("out-of-hbm", "dot_general.2", "bf16[131072,131072]", ": 32 GiB", "15.8 GiB is usable"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_reported_fault_comes_first_with_its_figures(name, faults, cli):
    kind, instruction, *phrases = FAULTS[name]
    first = hlotool.findings(hlotool.estimate(hlotool.load(faults / f"{name}.hlo"), chip="v5e"))[0]
    assert (first.kind, first.instruction_names[0]) == (kind, instruction)
    report = " ".join(
        cli("analyze", faults / f"{name}.hlo", "--chip", "v5e").stdout.split("Findings")[1].split()
    )
    # A gain in bytes stands in the margin, between the words of the second line.
    report = report.replace(" 505 MiB", "")
    assert [phrase for phrase in (instruction, *phrases) if phrase not in report] == []


def test_the_figures_that_findings_round_are_right_to_the_byte(faults):
    def ops_of(name):
        result = hlotool.estimate(hlotool.load(faults / f"{name}.hlo"), chip="v5e")
        return {op.name: op for op in result.ops}

    remat = ops_of("involuntary_remat")["all-gather.6"]
    assert remat.cost.transfer.size_bytes == 8_388_608
    assert remat.instruction.operands[0].shape.unpadded_bytes == 2_097_152
    exposed = ops_of("exposed_all_gather")
    assert exposed["all-gather.6"].cost.transfer.size_bytes == 16_777_216
    assert exposed["fusion"].cost.matmul_flops == 34_359_738_368
    assert ops_of("surprise_all_gather")["all-gather.6"].cost.transfer.size_bytes == 4_096
    padded = {i.name: i.shape for i in hlotool.load(faults / "padding_blowup.hlo").instructions()}
    assert (padded["rows"].size_bytes, padded["rows"].unpadded_bytes) == (536_870_912, 12_582_912)
    assert padded["points"].size_bytes == 16_777_216
    assert (padded["h"].size_bytes, padded["h"].unpadded_bytes) == (1_048_576, 262_144)


def test_a_kernel_fits_under_the_limit_that_is_advised(faults):
    module = hlotool.load(faults / "scoped_vmem_oom.pre.hlo")
    (finding,) = of_kind(hlotool.estimate(module, chip="v5e"), "out-of-vmem")
    assert finding.gain_bytes == 48 << 20
    assert "--xla_tpu_scoped_vmem_limit_kib=98304" in finding.remedy
    assert hlotool.findings(hlotool.estimate(module, chip="v5e", vmem_limit="98304KiB")) == []
    (finding,) = of_kind(hlotool.estimate(module, chip="v4"), "out-of-vmem")
    assert "v4 has only 16 MiB" in finding.remedy


@pytest.mark.parametrize("chip", ["v4", "v5e", "v5p", "v6e", "7x"])
@pytest.mark.parametrize("size", [1024, 2048])
def test_a_clean_matmul_has_no_findings(chip, size):
    assert hlotool.findings(estimate(matmul(size, size, size), chip=chip)) == []


def test_a_clean_program_says_so(samples, cli):
    assert "No findings." in cli("analyze", samples / "dumps/pallas_matmul.compiled.hlo.xz").stdout


def test_a_step_that_does_nothing_has_no_findings():
    assert hlotool.findings(estimate("x = f32[8] parameter(0)")) == []


def all_reduce_then_slice(offset):
    return f"""x = f32[4096,4096] parameter(0)
        given = u32[] parameter(1)
        id = u32[] partition-id()
        rows = u32[] constant(1024)
        zero = u32[] constant(0)
        mine = u32[] multiply(id, rows)
        total = f32[4096,4096] all-reduce(x), {RING}, to_apply=sum
        part = f32[1024,4096] dynamic-slice(total, {offset}, zero), dynamic_slice_sizes={{1024,4096}}"""


def test_an_all_reduce_of_which_each_keeps_a_part_gains_half():
    result = estimate(all_reduce_then_slice("mine"), devices=4, before=SUM)
    (sliced,), (exposed,) = of_kind(result, "sliced-all-reduce"), of_kind(result, "exposed-collective")
    assert sliced.instruction_names == ("total", "part")
    assert sliced.gain_seconds == pytest.approx(result.exposed_collective_seconds / 2)
    assert sliced.gain_seconds + exposed.gain_seconds <= result.exposed_collective_seconds


@pytest.mark.parametrize(
    "body",
    [
        all_reduce_then_slice("given"),
        all_reduce_then_slice("mine") + "\n both = (f32[1024,4096], f32[4096,4096]) tuple(part, total)",
    ],
    ids=["the same part everywhere", "also needed whole"],
)
def test_an_all_reduce_that_is_needed_is_left_alone(body):
    assert of_kind(estimate(body, devices=4, before=SUM), "sliced-all-reduce") == []


def test_f32_at_the_highest_precision_gains_five_passes_of_six():
    result = estimate(matmul(4096, 4096, 4096, "f32", ", operand_precision={highest,highest}"))
    (finding,) = of_kind(result, "f32-matmul")
    assert "6 passes" in finding.title
    assert finding.gain_seconds == pytest.approx(result.step_seconds * 5 / 6, rel=0.05)


def test_f32_at_the_default_precision_gains_only_bytes():
    result = estimate(matmul(8, 8192, 8192, "f32"))
    (finding,) = of_kind(result, "f32-matmul")
    assert finding.gain_seconds == pytest.approx(result.step_seconds / 2, rel=0.05)


@pytest.mark.parametrize(
    ("chip", "dtype", "names"), [("7x", "f8e4m3fn", [("y",)]), ("7x", "bf16", []), ("v6e", "f8e4m3fn", [])]
)
def test_bf16_matters_only_in_an_fp8_run_on_a_chip_that_gains(chip, dtype, names):
    other = f"\n q = {dtype}[8192,8192] parameter(2)\n z = bf16[8192,8192] dot(q, q), {DOT}"
    found = of_kind(estimate(matmul(8192, 8192, 8192) + other, chip=chip), "bf16-matmul")
    assert [finding.instruction_names for finding in found] == names


def test_a_matmul_that_half_fills_the_mxu():
    body = f"""x = bf16[4096,384]{{1,0:T(8,128)(2,1)S(1)}} parameter(0)
        w = bf16[384,4096]{{1,0:T(8,128)(2,1)S(1)}} parameter(1)
        y = bf16[4096,4096]{{1,0:T(8,128)(2,1)S(1)}} dot(x, w), {DOT}"""
    (finding,) = of_kind(estimate(body, chip="v6e"), "padding")
    assert "fills 75% of the 256 x 256 MXU" in finding.title
    assert of_kind(estimate(body, chip="v5e"), "padding") == []


def test_short_of_vmem_gains_what_the_advised_limit_does():
    body = matmul(16384, 8192, 8192)
    tight = estimate(body, chip="v6e", vmem_limit="4MiB")
    (finding,) = of_kind(tight, "short-of-vmem")
    roomy = estimate(body, chip="v6e", vmem_limit="98304KiB")
    assert "=98304" in finding.remedy
    assert finding.gain_seconds == pytest.approx(tight.step_seconds - roomy.step_seconds, rel=0.01)
    assert hlotool.findings(roomy) == []


def test_no_limit_is_advised_that_the_chip_lacks():
    chips = [
        hlotool.estimate(hlotool.parse("x = f32[] parameter(0)"), chip=c).machine.chip for c in ("v4", "7x")
    ]
    assert [[limit >> 20 for limit in vmem_limits(chip)] for chip in chips] == [[16], [32, 48, 60]]


def test_copies_of_one_line_are_merged_and_those_of_another_are_not():
    wide, tall = "f32[4096,4096]{1,0:T(8,128)}", "f32[4096,4096]{0,1:T(8,128)}"
    result = estimate(f"""x = {wide} parameter(0)
        a = {wide} negate(x)
        b = {tall} copy(a){at(3)}
        c = {wide} copy(b){at(3)}
        d = {tall} copy(c){at(9)}""")
    found = hlotool.findings(result)
    assert [(f.kind, sorted(f.instruction_names), str(f.source), f.scope) for f in found] == [
        ("copy", ["b", "c"], "model.py:3", "layer"),
        ("copy", ["d"], "model.py:9", "layer"),
    ]
    copying = sum(op.seconds for op in result.ops if op.name != "a")
    assert sum(finding.gain_seconds for finding in found) == pytest.approx(copying)


@pytest.mark.parametrize(("ballast", "has_room"), [(1, True), (15 << 30, False)])
def test_recomputation_gains_only_if_its_results_would_fit(ballast, has_room):
    again = at(5, "jit(f)/transpose(jvp(f))/checkpoint/rematted_computation/mlp/up")
    result = estimate(matmul(8192, 2048, 8192, extra=again) + f"\n ballast = u8[{ballast}] parameter(2)")
    (finding,) = of_kind(result, "recomputation")
    assert finding.gain_seconds == pytest.approx(
        has_room * (result.step_seconds - 2**28 / result.machine.hbm_rate)
    )
    assert ("mlp/up" in finding.remedy) == has_room


@pytest.mark.parametrize(("name", "count"), [("y.remat", 1), ("z.remat", 0)])
def test_the_compilers_clone_counts_only_beside_its_original(name, count):
    body = matmul(2048, 2048, 2048) + f"\n {name} = bf16[2048,2048] dot(x, w), {DOT}"
    assert len(of_kind(estimate(body), "recomputation")) == count


def test_out_of_hbm_suggests_donation_where_that_is_enough():
    (finding,) = of_kind(
        estimate("x = bf16[81920,65536] parameter(0)\n y = bf16[81920,65536] negate(x)"), "out-of-hbm"
    )
    assert finding.gain_bytes == (20 - 15.75) * 2**30
    assert "donate_argnums" in finding.remedy


def test_waiting_for_the_host():
    result = estimate(
        "x = f32[4096,4096]{1,0:T(8,128)S(5)} parameter(0)\n y = f32[4096,4096]{1,0:T(8,128)} copy(x)"
    )
    (finding,) = hlotool.findings(result)
    assert (finding.kind, finding.gain_seconds) == ("exposed-offload", pytest.approx(result.step_seconds))


@pytest.mark.parametrize(
    "name", ["transformer_fsdp", "transformer_tensor_parallel", "mixture_of_experts", "convnet"]
)
def test_gains_never_add_up_to_more_than_the_step(name, samples):
    result = hlotool.estimate(hlotool.load(samples / f"dumps/{name}.compiled.hlo.xz"))
    found = hlotool.findings(result)
    assert 0 < sum(finding.gain_seconds for finding in found) < result.step_seconds
    waits = sum(finding.gain_seconds for finding in found if finding.kind == "exposed-collective")
    assert waits <= result.exposed_collective_seconds * (1 + 1e-9)
    names = {instruction.name for instruction in result.module.instructions()}
    assert all(names.issuperset(finding.instruction_names) for finding in found)


def test_the_report_shows_three_findings_unless_asked(cli):
    short, full = cli("analyze", "--sample").stdout, cli("analyze", "--sample", "--all").stdout
    assert "more with --all" in short
    assert "more with --all" not in full
    assert len(short.splitlines()) <= 45 < len(full.splitlines()) + 10


def test_json_has_findings_only_on_request(faults, cli):
    path = faults / "exposed_all_gather.hlo"
    result = hlotool.estimate(hlotool.load(path), chip="v5e")
    arguments = "analyze", path, "--chip", "v5e", "--format", "json"
    assert json.loads(cli(*arguments).stdout) == result.to_dict()
    found = json.loads(cli(*arguments, "--findings").stdout)["findings"]
    assert found == [finding.to_dict() for finding in hlotool.findings(result)]
    assert found[0]["source"] == "/src/demo/example/gen.py:32"


def test_a_dumps_text_stays_text(faults, cli):
    text = (faults / "exposed_all_gather.hlo").read_text().replace("gen.py", "[red]\\033[2Jgen.py")
    report = cli("analyze", "-", "--chip", "v5e", stdin=text).stdout.split("Findings")[1]
    assert "[red]?[2Jgen.py" in report


def test_matmuls_inside_a_library_routine_are_not_the_users_to_cast():
    def found(primitive):
        extra = f', operand_precision={{highest,highest}}, metadata={{op_name="jit(f)/{primitive}"}}'
        return of_kind(estimate(matmul(2048, 2048, 2048, "f32", extra)), "f32-matmul")

    assert found("dot_general")
    assert not found("triangular_solve")


def test_a_ragged_dot_that_multiplies_every_row_with_every_group():
    body = """x = bf16[8,4096,4096] parameter(0)
        w = bf16[8,4096,4096] parameter(1)
        y = bf16[8,4096,4096] convolution(x, w), window={size=8 stride=7 lhs_dilate=8},
          dim_labels=0bf_0io->0bf, metadata={op_name="jit(f)/ragged_dot_general"}"""
    result = estimate(body)
    (finding,) = of_kind(result, "dense-ragged-dot")
    assert "all 8 groups" in finding.title
    assert 0.5 < finding.gain_seconds / result.step_seconds < 7 / 8 + 0.02
    assert not of_kind(estimate(body.replace("ragged_", "")), "dense-ragged-dot")
