# mypy: disable-error-code="no-untyped-def, untyped-decorator, misc"
# Triton reads annotations as part of the kernel's signature, so most arguments have none.
"""The Triton kernel: tl.dot_scaled where there is an FP4 MMA, else decoding before tl.dot.

Operands come as in cpp/common/abi.h, so both scale layouts are only a matter of strides.
"""

import triton
import triton.language as tl


@triton.jit
def _load_codes(rows, start, k, TILE_K: tl.constexpr):
    columns = start // 2 + tl.arange(0, TILE_K // 2)
    return tl.load(rows[:, None] + columns[None, :], mask=columns[None, :] < k // 2, other=0)


@triton.jit
def _load_scales(rows, group_stride, start, k, TILE_K: tl.constexpr):
    blocks = start // 16 + tl.arange(0, TILE_K // 16)
    offsets = blocks // 4 * group_stride + blocks % 4
    return tl.load(rows[:, None] + offsets[None, :], mask=blocks[None, :] < k // 16, other=0)


@triton.jit
def _decode(packed, scale_bits, dtype: tl.constexpr):
    """Returns code x scale. Each becomes a float16 by moving its bits, which any GPU can do."""
    codes = tl.interleave(packed & 0xF, packed >> 4).to(tl.uint16)
    bits = ((codes & 8) << 12) | ((codes & 7) << 9)
    values = bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)  # x 2^-14
    bits = tl.where(scale_bits == 0x7F, 0x7E00, scale_bits.to(tl.int32) << 7)
    scales = bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)  # x 2^-8
    blocks = tl.reshape(values, (scales.shape[0], scales.shape[1], 16))
    return tl.reshape(blocks * (scales * 4194304.0)[:, :, None], values.shape).to(dtype)


@triton.jit
def _scale_rows(scales, rows, stride_1, stride_32, stride_128):
    return scales + rows % 32 * stride_1 + rows // 32 % 4 * stride_32 + rows // 128 * stride_128


@triton.jit(do_not_specialize=["m", "a_batch", "as_batch", "ag_batch", "out_batch"])
def gemm_kernel(
    a, a_batch, a_row, a_scales, as_batch, as_1, as_32, as_128, as_group,
    a_global, ag_batch, ag_row,
    b, b_batch, b_row, b_scales, bs_batch, bs_1, bs_32, bs_128, bs_group,
    b_global, bg_batch, bg_row,
    out, out_batch, out_row, out_column, bias, bias_batch, bias_column, alpha, host_alpha, m, n, k,
    TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr, DOT_SCALED: tl.constexpr,
):  # fmt: skip
    tile = tl.program_id(0).to(tl.int64)
    down, across = tl.cdiv(m, TILE_M), tl.cdiv(n, TILE_N)
    batch = tile // down // across
    out_tokens = tile % down * TILE_M + tl.arange(0, TILE_M)
    out_columns = tile // down % across * TILE_N + tl.arange(0, TILE_N)
    # Rows past an edge repeat the last one, and are not stored.
    tokens, columns = tl.minimum(out_tokens, m - 1), tl.minimum(out_columns, n - 1)

    a_rows = a + batch * a_batch + tokens * a_row
    b_rows = b + batch * b_batch + columns * b_row
    b_scale_rows = _scale_rows(b_scales + batch * bs_batch, columns, bs_1, bs_32, bs_128)
    if a_scales is not None:
        a_scale_rows = _scale_rows(a_scales + batch * as_batch, tokens, as_1, as_32, as_128)

    sums = tl.zeros((TILE_M, TILE_N), tl.float32)
    for start in range(0, k, TILE_K):
        b_codes = _load_codes(b_rows, start, k, TILE_K)
        b_bits = _load_scales(b_scale_rows, bs_group, start, k, TILE_K)
        if a_scales is None:
            along_k = start + tl.arange(0, TILE_K)
            x = tl.load(a_rows[:, None] + along_k[None, :], mask=along_k[None, :] < k, other=0.0)
            sums = tl.dot(x, tl.trans(_decode(b_codes, b_bits, x.dtype)), sums)
        else:
            a_codes = _load_codes(a_rows, start, k, TILE_K)
            a_bits = _load_scales(a_scale_rows, as_group, start, k, TILE_K)
            if DOT_SCALED:
                a_e4m3 = a_bits.to(tl.float8e4nv, bitcast=True)
                b_e4m3 = b_bits.to(tl.float8e4nv, bitcast=True)
                sums = tl.dot_scaled(a_codes, a_e4m3, "e2m1", b_codes.T, b_e4m3, "e2m1", sums)
            else:
                x = _decode(a_codes, a_bits, tl.float16)
                sums = tl.dot(x, tl.trans(_decode(b_codes, b_bits, tl.float16)), sums)

    multiplier = tl.zeros((TILE_N,), tl.float32) + host_alpha
    if alpha is not None:
        multiplier *= tl.load(alpha).to(tl.float32)
    if b_global is not None:
        multiplier *= tl.load(b_global + batch * bg_batch + columns * bg_row).to(tl.float32)
    if a_global is not None:
        sums *= tl.load(a_global + batch * ag_batch + tokens * ag_row).to(tl.float32)[:, None]
    sums *= multiplier[None, :]
    if bias is not None:
        sums += tl.load(bias + batch * bias_batch + columns * bias_column).to(tl.float32)[None, :]
    tl.store(
        out + batch * out_batch + out_tokens[:, None] * out_row + out_columns[None, :] * out_column,
        sums.to(out.dtype.element_ty),
        mask=(out_tokens[:, None] < m) & (out_columns[None, :] < n),
    )
