import base64
import random
import re
import subprocess
import sys

import pytest

from hlotool.hlo import HloError
from hlotool.xla import kernels
from hlotool.xla.kernels import read_kernel


@pytest.fixture
def body(faults):
    return re.search(r'"body": ?"([^"]*)"', (faults / "scoped_vmem_oom.pre.hlo").read_text())[1]


def test_grid_and_blocks(body):
    kernel = read_kernel(body)
    assert (kernel.grid, kernel.semantics, kernel.core) == ((4,), ("arbitrary",), "tensorcore")
    assert [(b.dims, b.dtype, b.space, b.axes) for b in kernel.buffers] == [
        ((2048, 2048), "f32", "vmem", (0,))
    ] * 2
    assert read_kernel(body) is kernel


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("not base64!", "not base64"),
        (base64.b64encode(b"nonsense").decode(), "nonsense"),
        (base64.b64encode(b"module {}").decode(), "not a Mosaic kernel"),
        ("", "not a Mosaic kernel"),
    ],
)
def test_what_is_no_kernel_is_refused(text, cause):
    with pytest.raises(HloError, match=cause):
        read_kernel(text)


def test_damage_never_crashes_the_process(body):
    generator, refused = random.Random(0), 0
    for _ in range(40):
        damaged = bytearray(base64.b64decode(body))
        for position in generator.sample(range(len(damaged)), 3):
            damaged[position] = generator.randrange(256)
        try:
            read_kernel(base64.b64encode(damaged).decode())
        except HloError:
            refused += 1
    assert refused > 10
    kernels._read.cache_clear()
    assert read_kernel(body).grid == (4,)


def test_jax_is_not_imported(body):
    script = (
        "import sys; from hlotool.xla.kernels import read_kernel; read_kernel(sys.argv[1]);"
        "print([name for name in sys.modules if name.startswith('jax')])"
    )
    done = subprocess.run([sys.executable, "-c", script, body], capture_output=True, text=True, check=True)
    assert (done.stdout, done.stderr) == ("[]\n", "")


def test_a_kernel_that_the_compiler_wrote_as_text():
    text = """module { func.func @main(%x: memref<8x128xf32, #tpu.memory_space<vmem>>) {
      %c0 = arith.constant 0 : index
      %0 = vector.load %x[%c0, %c0] : memref<8x128xf32, #tpu.memory_space<vmem>>, vector<8x128xf32>
      %1 = arith.addf %0, %0 : vector<8x128xf32>
      return } }"""
    assert read_kernel(base64.b64encode(text.encode()).decode()).body.work.vector_ops == 8 * 128


def test_the_attributes_of_the_tpu_dialect():
    memory = "memref<8x128xf32, #tpu.memory_space<vmem>>"
    text = f"""
    "func.func"() ({{ ^bb0(%i: i32, %x: {memory}):
      %v = "stable_mosaic.vector.load"(%x) : ({memory}) -> vector<8x128xf32>
      %p = "stable_mosaic.tpu.matmul"(%v, %v) {{precision = #tpu.contract_precision<fp32>,
        dimension_numbers = #tpu.dot_dimension_numbers<[1], [1], [0], [0], [0, 0, 1, 0], [], []>}}
        : (vector<8x128xf32>, vector<8x128xf32>) -> vector<8x8xf32>
    }}) {{sym_name = "main", tpu.core_type = #tpu.core_type<sc_vector_subcore>, iteration_bounds = array<i64: 3>,
      dimension_semantics = [#tpu.dimension_semantics<parallel>], window_params = [{{transform_indices = @map,
      window_kind = #tpu.element_window<[0, 0], [0, 0]>, pipeline_mode = #tpu.pipeline_mode<synchronous>}}]}} : () -> ()
    "func.func"() ({{ ^bb0(%i: i32): "func.return"(%i) : (i32) -> () }}) {{sym_name = "map"}} : () -> ()
    """.replace('"func.', '"stable_mosaic.func.')
    kernel = read_kernel(base64.b64encode(text.encode()).decode())
    assert (kernel.grid, kernel.semantics, kernel.core) == ((3,), ("parallel",), "sparsecore")
    assert [(b.axes, b.copies, b.overlapping) for b in kernel.buffers] == [((0,), 1, True)]
    assert [(m.m, m.k, m.n, m.precision) for m in kernel.body.work.matmuls] == [(8, 128, 8, "highest")]
