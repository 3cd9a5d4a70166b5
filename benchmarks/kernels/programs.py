"""The program behind each row of kernel_times.csv. Only filling the cache needs tokamax.

That is 0.0.18, which has rewritten the cross-entropy kernels that were measured. LOSS_KERNELS in the
environment names their file in 0.0.12:
_src/ops/linear_softmax_cross_entropy_loss/pallas_mosaic_tpu_kernel.py.
"""

import functools
import os
import re
import runpy

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas.ops.tpu import flash_attention, matmul, megablox, paged_attention
from jax.experimental.pallas.ops.tpu import splash_attention as splash
from tokamax._src.ops.attention import base as attention
from tokamax._src.ops.attention import pallas_mosaic_tpu as forward
from tokamax._src.ops.attention import pallas_mosaic_tpu_vjp as backward
from tokamax._src.ops.ragged_dot import pallas_mosaic_tpu as ragged

from hlotool.machine.machine import resolve_machine
from hlotool.tools.dump import target_of
from hlotool.xla.compiler import lowered_text
from hlotool.xla.lowering import lower_function

DTYPES = {"bf16": "bfloat16", "f32": "float32", "i32": "int32"}
BF16 = jax.lax.DotAlgorithmPreset.BF16_BF16_F32


def lowered(row):
    """In this process: `hlotool.dump` starts another for each program."""
    function, arguments = BUILDERS[row.kernel](row.shapes, row.blocks)
    return lowered_text(lower_function(function, arguments, {}, target_of(resolve_machine(1, chip=row.chip))))


def arrays(*texts):
    found = re.findall(r"(bf16|f32|i32)\[([\d,]*)\]", " ".join(texts))
    return [jax.ShapeDtypeStruct([int(d) for d in dims.split(",") if d], DTYPES[t]) for t, dims in found]


def integers(*dims):
    return jax.ShapeDtypeStruct(dims, jnp.int32)


def attention_settings(shapes):
    unused = ("bias", "logits_soft_cap", "dropout_mask", "paging_info", "q_indices", "k_indices")
    return dict.fromkeys(unused) | {
        "precision": (BF16, BF16),
        "logits_dtype": jnp.dtype("float32"),
        "logits_scale": arrays(shapes["q"])[0].shape[-1] ** -0.5,
        "mask": attention.Mask(**shapes["mask"]),
        "dropout_rate": 0.0,
        "normalize_output": True,
        "return_residuals": shapes.get("return_residuals", False),
    }


def tokamax_attention(shapes, blocks):
    op, config = forward.PallasMosaicTpuFlashAttention(), forward.Config(**blocks)
    function = functools.partial(op._fwd, config=config, **attention_settings(shapes))
    return function, arrays(shapes["q"], shapes["k"], shapes["v"])


def tokamax_attention_vjp(shapes, blocks):
    op, config = backward.PallasMosaicTpuFlashAttentionVjp(), backward.Config(**blocks)
    function = functools.partial(op._fwd, config=config, **attention_settings(shapes))
    rest = arrays(*(shapes[name] for name in ("out", "dout", "q", "k", "v")))
    return function, [tuple(arrays(*shapes["residuals"])), *rest]


def tokamax_ragged_dot(shapes, blocks):
    numbers = shapes["ragged_dot_dimension_numbers"]
    modes = (
        ragged.DRHS_RAGGED_DOT_DIM_NUMS,
        ragged.DEFAULT_RAGGED_DOT_DIM_NUMS,
        ragged.DLHS_RAGGED_DOT_DIM_NUMS,
    )
    sizes = shapes["group_sizes"]

    def function(lhs, rhs, sizes):
        return ragged.PallasMosaicTpuRaggedDot()._fwd(
            lhs,
            rhs,
            group_sizes=sizes,
            ragged_dot_dimension_numbers=modes[numbers["dot_dimension_numbers"][0][1][0]],
            precision=(jax.lax.Precision.DEFAULT,) * 2,
            preferred_element_type=None,
            config=ragged.Config(**blocks),
        )[0]

    groups = len(sizes) if isinstance(sizes, list) else sizes["num_groups"]
    return function, [*arrays(shapes["lhs"], shapes["rhs"]), integers(groups)]


@functools.cache
def loss_kernels():
    return runpy.run_path(os.environ["LOSS_KERNELS"])


def tokamax_loss(shapes, blocks):
    function = loss_kernels()["linear_softmax_cross_entropy_loss_fwd_pallas_mosaic_tpu"]
    arguments = arrays(shapes["x"], shapes["labels"], shapes["w"])
    return functools.partial(function, reduction=shapes["reduction"], **blocks), arguments


def tokamax_loss_vjp(shapes, blocks):
    function = loss_kernels()["linear_softmax_cross_entropy_loss_bwd_pallas_mosaic_tpu"]
    arguments = arrays(shapes["dout"], *shapes["residuals"], shapes["x"], shapes["labels"], shapes["w"])
    return functools.partial(function, reduction=shapes["reduction"], **blocks), arguments


def jax_flash(shapes, blocks):
    sizes = flash_attention.BlockSizes(block_b=1, **blocks)
    function = functools.partial(
        flash_attention.flash_attention, causal=True, sm_scale=0.1, block_sizes=sizes
    )
    return function, arrays(shapes) * 3


def jax_splash(shapes, blocks):
    """Where the source says so, it transposes its arrays and repeats the KV heads."""
    (q,) = arrays(shapes)
    is_by_token = q.shape[-2] < q.shape[-3]
    heads, length = (q.shape[-2], q.shape[-3]) if is_by_token else q.shape[-3:-1]
    kv_dims = (*q.shape[:-3], *((length, 8) if is_by_token else (8, length)), q.shape[-1])
    mask = splash.MultiHeadMask([splash.CausalMask((length, length))] * heads)

    def function(q, k, v):
        sizes = splash.BlockSizes(**blocks)
        kernel = splash.make_splash_mha(mask, block_sizes=sizes, head_shards=1, q_seq_shards=1)
        if q.ndim == 3:
            return kernel(q, k, v)
        order = (0, 2, 1, 3) if is_by_token else (0, 1, 2, 3)
        k, v = (jnp.repeat(x.transpose(order), heads // 8, axis=1) for x in (k, v))
        return jax.vmap(kernel)(q.transpose(order), k, v).transpose(order)

    return function, [q, *[jax.ShapeDtypeStruct(kv_dims, q.dtype)] * 2]


def tokamax_splash(shapes, blocks):
    library = forward.splash
    q, v = arrays(shapes)
    mask = forward.common.mask_lib.CausalMask((q.shape[2],) * 2)

    def function(q, k, v):
        config = library.SplashConfig(**blocks)
        return jax.vmap(library.make_splash_mha(mask, config=config, q_seq_shards=1))(q, k, v)

    return function, [q, q, v]


def jax_paged(shapes, blocks):
    q, pages = arrays(shapes)
    table = integers(q.shape[0], pages.shape[1] // q.shape[0])
    function = functools.partial(paged_attention.paged_attention, **blocks)
    return function, [q, pages, pages, integers(q.shape[0]), table]


def jax_matmul(shapes, blocks):
    tiles = {"block_shape": (blocks["bm"], blocks["bn"]), "block_k": blocks["bk"]}
    return functools.partial(matmul.matmul, **tiles), arrays(shapes)


def dense_with_bias(shapes, blocks):
    """The source gives no code, so this is the usual form."""
    (x, w), (m, k, n) = arrays(shapes), (blocks[name] for name in ("bm", "bk", "bn"))
    grid = x.shape[0] // m, w.shape[1] // n, x.shape[1] // k

    def kernel(x, w, bias, out, total):
        @pl.when(pl.program_id(2) == 0)
        def start():
            total[...] = jnp.zeros_like(total)

        total[...] += jnp.dot(x[...], w[...], preferred_element_type=jnp.float32)

        @pl.when(pl.program_id(2) == grid[2] - 1)
        def finish():
            out[...] = (total[...] + bias[...]).astype(out.dtype)

    function = pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct((x.shape[0], w.shape[1]), x.dtype),
        grid=grid,
        in_specs=[
            pl.BlockSpec((m, k), lambda i, j, d: (i, d)),
            pl.BlockSpec((k, n), lambda i, j, d: (d, j)),
            pl.BlockSpec((1, n), lambda i, j, d: (0, j)),
        ],
        out_specs=pl.BlockSpec((m, n), lambda i, j, d: (i, j)),
        scratch_shapes=[pltpu.VMEM((m, n), jnp.float32)],
    )
    return function, [x, w, jax.ShapeDtypeStruct((1, w.shape[1]), x.dtype)]


def megablox_gmm(shapes, blocks):
    lhs, rhs = arrays(shapes)

    def function(lhs, rhs, sizes):
        return megablox.gmm(lhs, rhs, sizes, tiling=(blocks["tm"], blocks["tk"], blocks["tn"]))

    return function, [lhs, rhs, integers(rhs.shape[0])]


TOKAMAX = "tokamax pallas_mosaic_tpu_"
BUILDERS = {
    f"{TOKAMAX}flash_attention": tokamax_attention,
    f"{TOKAMAX}flash_attention_vjp": tokamax_attention_vjp,
    f"{TOKAMAX}ragged_dot": tokamax_ragged_dot,
    f"{TOKAMAX}linear_softmax_cross_entropy_loss": tokamax_loss,
    f"{TOKAMAX}linear_softmax_cross_entropy_loss_vjp": tokamax_loss_vjp,
    "tokamax splash": tokamax_splash,
    "jax flash_attention": jax_flash,
    "jax splash": jax_splash,
    "jax paged_attention": jax_paged,
    "jax matmul": jax_matmul,
    "dense with bias": dense_with_bias,
    "megablox gmm": megablox_gmm,
}
