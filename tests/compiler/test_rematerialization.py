import pytest

import hlotool
from hlotool.hlo.verifier import verify
from tests.fixtures.texts import module_of

GIB = 2**30
WIDE = "bf16[524288,1024]"  # 1 GiB
MATMUL_FLOPS = 2 * 524288 * 1024 * 1024
CONTRACTING = "lhs_contracting_dims={1}, rhs_contracting_dims={0}"


def there_and_back(layers, forward=f"dot(@, w), {CONTRACTING}"):
    """Every layer's result is read again on the way back, so no order helps."""
    lines = [f"h0 = {WIDE} parameter(0)", "w = bf16[1024,1024] parameter(1)"]
    lines += [f"h{n + 1} = {WIDE} {forward.replace('@', f'h{n}')}" for n in range(layers)]
    last = f"h{layers}"
    for n in reversed(range(1, layers)):
        lines.append(f'g{n} = {WIDE} custom-call({last}, h{n}), custom_call_target="back"')
        last = f"g{n}"
    return module_of("\n".join(lines))


def clones(estimate):
    return [op for op in estimate.ops if ".remat" in op.name]


def test_a_step_with_room_repeats_nothing():
    estimate = hlotool.estimate(there_and_back(10), chip="v5e")
    assert not clones(estimate)
    assert not any("remateri" in sentence for sentence in estimate.assumptions)


@pytest.mark.parametrize("layers", [16, 22, 36])
def test_a_step_that_is_too_large_fits_and_pays_for_it(layers):
    module = there_and_back(layers)
    roomy = hlotool.estimate(
        module, chip="v5e", flags="xla_jf_rematerialization_percent_shared_memory_limit=400"
    )
    assert roomy.peak_hbm_bytes > layers * GIB and not roomy.fits_hbm
    estimate = hlotool.estimate(module, chip="v5e")
    verify(estimate.module)
    assert 0.8 < estimate.peak_hbm_bytes / estimate.usable_hbm_bytes <= 0.95
    assert estimate.fits_hbm and estimate.fit != "doesn't fit"
    repeated = len(clones(estimate))
    assert layers - 14 <= repeated < 1.5 * layers
    assert estimate.matmul_flops == (layers + repeated) * MATMUL_FLOPS
    assert estimate.step_seconds > roomy.step_seconds + repeated * MATMUL_FLOPS / estimate.machine.peak_flops
    assert any(f"rematerialize: {repeated} ops" in sentence for sentence in estimate.assumptions)
    assert any("The compiler ran short of HBM" in finding.title for finding in hlotool.findings(estimate))


def test_what_an_opaque_call_made_is_kept():
    estimate = hlotool.estimate(there_and_back(22, 'custom-call(@), custom_call_target="k"'), chip="v5e")
    assert not clones(estimate)
    assert estimate.fit == "doesn't fit"


def test_a_module_timed_as_it_is_repeats_nothing():
    assert not hlotool.estimate(there_and_back(22), chip="v5e", as_is=True).fits_hbm


def test_a_gathered_weight_is_gathered_again_and_that_is_hidden():
    """Twenty weights of 1 GiB, each read on the way there and on the way back."""
    x, group = "bf16[16384,16384]", "replica_groups={{0,1,2,3}}, use_global_device_ids=true"
    lines = [f"h0 = {x} parameter(0)"]
    for n in range(20):
        lines += [
            f"s{n} = bf16[16384,8192] parameter({n + 1})",
            f"w{n} = bf16[16384,32768] all-gather(s{n}), dimensions={{1}}, channel_id={n + 1}, {group}",
        ]
    for step, n in enumerate([*range(20), *reversed(range(20))]):
        lines += [
            f"u{step} = bf16[16384,32768] dot(h{step}, w{n}), {CONTRACTING}",
            f"h{step + 1} = {x} dot(u{step}, w{n}), lhs_contracting_dims={{1}}, rhs_contracting_dims={{1}}",
        ]
    module = module_of("\n".join(lines), devices=4)
    estimate = hlotool.estimate(module, chip="v5e", topology="2x2", flags="xla_enable_async_all_gather=true")
    verify(estimate.module)
    assert estimate.fits_hbm
    assert clones(estimate) and all("all-gather" in op.instruction.opcode for op in clones(estimate))
    assert sum(op.exposed_seconds for op in clones(estimate)) < 0.01 * estimate.step_seconds


def test_scheduling_again_for_other_collectives_repeats_nothing():
    module = there_and_back(22)
    module.is_scheduled = True
    assert not clones(hlotool.estimate(module, chip="v5e", collectives="blocking", as_is=True))
