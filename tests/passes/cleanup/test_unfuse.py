import numpy as np
import pytest

import hlotool
from hlotool.hlo import Shape
from tests.fixtures.texts import module_of, opcodes_in, rewritten

SCHEDULED = ", is_scheduled=true"


def in_memory(array, shape):
    """The elements in the order in which the layout stores them, with -1 for padding."""
    array = array.transpose(shape.minor_to_major[::-1])
    for tile in shape.layout.tiles:
        array = array.reshape((1,) * (len(tile) - array.ndim) + array.shape)
        lead = array.ndim - len(tile)
        sides = list(zip(array.shape[lead:], tile, strict=True))
        array = np.pad(array, [(0, 0)] * lead + [(0, -n % side) for n, side in sides], constant_values=-1)
        array = array.reshape(*array.shape[:lead], *(k for n, side in sides for k in (-(-n // side), side)))
        array = array.transpose(*range(lead), *range(lead, array.ndim, 2), *range(lead + 1, array.ndim, 2))
    return array.ravel()


def evaluated(instruction, argument):
    if instruction.opcode == "parameter":
        return argument
    value, dims = evaluated(instruction.operands[0], argument), instruction.shape.dims
    if instruction.opcode == "transpose":
        return value.transpose(instruction.ints("dimensions"))
    return value[tuple(map(slice, dims))] if instruction.opcode == "slice" else value.reshape(dims)


@pytest.mark.parametrize(
    ("source", "result"),
    [
        ("f32[4,6]{1,0}", "f32[6,4]{0,1}"),
        ("f32[4,6]{0,1}", "f32[24]{0}"),
        ("f32[2,3,4]{0,2,1}", "f32[2,12]{0,1}"),
        ("f32[16,256]{1,0:T(8,128)}", "f32[2,8,256]{2,1,0:T(8,128)}"),
        ("f32[8,256]{1,0:T(8,128)}", "f32[2,8,128]{2,1,0:T(8,128)}"),  # shows the tiles: no plain reshape
        ("f32[16,256]{1,0:T(8,128)}", "f32[4096]{0:T(1024)}"),
        ("bf16[16,256]{0,1:T(8,128)(2,1)}", "bf16[256,16,1]{1,0,2:T(8,128)(2,1)}"),
        ("bf16[16,256]{1,0:T(8,128)(2,1)}", "bf16[4,4,256]{2,1,0:T(4,128)(2,1)}"),
        ("f32[3,20,130]{2,1,0:T(8,128)}", "f32[130,3,20]{0,2,1:T(8,128)}"),
        ("f32[8,128]{1,0:T(8,128)}", "f32[8,127]{1,0:T(8,128)}"),
    ],
)
def test_a_bitcast_becomes_what_reading_the_same_memory_gives(source, result):
    module = module_of(f"x = {source} parameter(0)\n ROOT r = {result} bitcast(x)", header=SCHEDULED)
    plain, _ = rewritten(module, "unfuse")
    assert not plain.find("bitcast")
    source, result = Shape.parse(source), Shape.parse(result)
    argument = np.arange(source.element_count).reshape(source.dims)
    stored = in_memory(evaluated(plain.entry.root, argument), result)
    assert np.array_equal(stored[stored >= 0], in_memory(argument, source)[stored >= 0])


def test_a_bitcast_through_padding_stays_with_both_layouts():
    shapes = "f32[6,100]{1,0:T(8,128)}", "f32[600]{0:T(1024)}"
    module = module_of("x = {} parameter(0)\n ROOT r = {} bitcast(x)".format(*shapes), header=SCHEDULED)
    result, reasons = rewritten(module, "unfuse")
    root = result.entry.root
    assert (str(root.operands[0].shape), str(root.shape), root.opcode) == (*shapes, "bitcast")
    assert "padding" in reasons


@pytest.mark.parametrize(
    ("lhs", "rhs", "result", "attributes", "opcode"),
    [
        ("4,6", "8,6", "8,4", "dim_labels=bf_oi->fb", "dot"),
        ("2,4,6", "6,8,1", "2,4,8", "window={size=1}, dim_labels=0bf_io0->0bf", "dot"),
        ("3,4,6", "3,4,8", "6,8,1", "window={size=3}, dim_labels=0fb_0io->bf0", "dot"),
        ("4,6,1", "6,3,8", "4,3,8", "window={size=3 pad=2_2 rhs_reversal=1}, dim_labels=bf0_i0o->b0f", "dot"),
        ("3,4,6", "3,6,8", "4,3,8", "window={size=3 stride=2 lhs_dilate=3}, dim_labels=0bf_0io->b0f", "dot"),
        ("4,6,1", "6,3,8", "4,3,8", "window={size=3 pad=2_2}, dim_labels=bf0_i0o->b0f", "convolution"),
        ("2,5,6", "3,6,8", "2,3,8", "window={size=3}, dim_labels=b0f_0io->b0f", "convolution"),
    ],
)
def test_matmuls_become_dots_and_convolutions_stay(lhs, rhs, result, attributes, opcode, assert_same_results):
    def program(layout):
        return module_of(f"""
            x = f32[{lhs}] parameter(0)
            w = f32[{rhs}] parameter(1)
            h = f32[{result}] convolution(x, w), {attributes}
            ROOT r = f32[{Shape.parse(f"f32[{result}]").element_count}]{layout} reshape(h)""")

    plain, _ = rewritten(program("{0:T(128)}"), "unfuse")
    assert [i.opcode for i in plain.find("dot", "convolution")] == [opcode]
    assert_same_results(program(""), plain)


def test_a_compiled_dump_becomes_the_program_that_was_compiled(faults, hlo_golden):
    result, _ = rewritten(hlotool.load(faults / "exposed_all_gather.hlo"), "unfuse")
    assert opcodes_in(result.entry) == {"all-gather": 1, "dot": 1}
    assert not result.is_scheduled
    hlo_golden(result)


@pytest.mark.parametrize("name", ["mlp", "ffn_tensor_parallel", "transformer_tensor_parallel"])
def test_compiled_samples_keep_their_matmuls(name, samples):
    compiled = hlotool.load(samples / f"dumps/{name}.compiled.hlo.xz")
    result = hlotool.optimize(compiled, "unfuse")
    assert not result.find("fusion", "convolution", "bitcast", "copy-start", "slice-start")
    flops = [hlotool.estimate(module, as_is=True).matmul_flops for module in (compiled, result)]
    assert flops[1] == pytest.approx(flops[0])


def compile_as_written(module):
    """Only the entry is fitted to the caller, since `portable` would mend what unfuse must."""
    from hlotool.xla.execute import Executable
    from hlotool.xla.portable import _flatten_entry

    for parameter in module.entry.parameters:
        parameter.attrs.pop("sharding", None)
    _flatten_entry(module)
    module.attrs = {"num_partitions": str(module.num_partitions)}
    return Executable(module)


def test_a_sort_compiled_for_a_cpu_compiles_again():
    import jax

    x = np.random.default_rng(0).standard_normal((4, 16), np.float32)
    compiled = jax.jit(lambda x: (jax.numpy.sort(x), jax.lax.top_k(x, 3)[0])).lower(x).compile()
    plain = hlotool.optimize(hlotool.parse(compiled.as_text()), "unfuse")
    assert not plain.find("bitcast", "fusion")
    ordered, top = compile_as_written(plain)([x[None]])
    assert np.array_equal(ordered[0], np.sort(x))
    assert np.array_equal(top[0], np.sort(x)[:, :-4:-1])


@pytest.mark.parametrize("name", ["mixture_of_experts", "pipeline"])
def test_a_compiled_sample_compiles_again(name, samples):
    """One has copies on a SparseCore, and the other fresh buffers and a combined all-reduce."""
    plain = hlotool.optimize(hlotool.load(samples / f"dumps/{name}.compiled.hlo.xz"), "unfuse")
    assert not plain.find("call-start", "custom-call")  # first, since XLA aborts on them
    assert not any(op.shape.is_tuple for op in plain.find("all-reduce"))
    compile_as_written(plain)


def test_a_prefetch_is_undone_in_whatever_order_its_slices_came():
    entry = """x = f32[4,8]{1,0} parameter(0)
        low = f32[2,8]{1,0} slice(x), slice={[0:2], [0:8]}
        high = f32[2,8]{1,0} slice(x), slice={[2:4], [0:8]}
        all = f32[4,8]{1,0} custom-call(high, low), custom_call_target="ConcatBitcast"
        ROOT r = f32[4,8]{1,0} negate(all)"""
    plain, _ = rewritten(module_of(entry, header=SCHEDULED), "unfuse")
    assert opcodes_in(plain.entry) == {"negate": 1}


@pytest.mark.parametrize(("passes", "warns"), [("fusion", True), ("fusion,unfuse", False)])
def test_opt_says_when_xla_will_not_compile_its_output(passes, warns, cli, samples):
    result = cli("opt", samples / "dumps/mlp.small.hlo", "--passes", passes, "--chip", "v5e")
    assert result.exit_code == 0
    assert ("XLA won't compile this output" in result.stderr) == warns


@pytest.mark.tpu
def test_what_the_tpu_compiler_made_still_computes_the_program(assert_same_results):
    import jax
    import jax.numpy as jnp

    def attention(x, w):
        q, k, v = jnp.einsum("bsd,dthe->tbshe", x, w, precision="highest")
        scores = jnp.tanh(jnp.einsum("bshe,bthe->bhst", q, k, precision="highest"))
        return jnp.einsum("bhst,bthe->bshe", scores, v, precision="highest").reshape(2, 16, -1).sum()

    arguments = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in [(2, 16, 128), (128, 3, 4, 128)]]
    lowered, compiled = (
        hlotool.parse(hlotool.dump(jax.grad(attention, (0, 1)), *arguments, stage=stage, chip="v5e"))
        for stage in ("lowered", "compiled")
    )
    assert compiled.find("bitcast")
    plain = hlotool.optimize(compiled, "unfuse")
    assert not plain.find("fusion", "convolution", "bitcast")
    assert_same_results(lowered, plain)
