import base64
import random
import re
import subprocess
import sys

import pytest

from hlotool.hlo import HloError
from hlotool.xla.kernels import read_kernel
from hlotool.xla.kernels.decoder import DECODER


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
    assert "func.func" in DECODER.decode(body)


def test_a_dead_reader_is_replaced(body):
    child = DECODER.start()
    child.kill()
    child.wait()
    assert "func.func" in DECODER.decode(body)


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
