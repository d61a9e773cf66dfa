"""Random shapes, strides, offsets, layouts and types, with guard elements around the output."""

import hypothesis
import pytest
import torch
from hypothesis import strategies as st

import nvfp4_cutlass as nv
from tests.support.oracle import DTYPES, assert_product, block, random_bytes, values_of

pytestmark = pytest.mark.filterwarnings("ignore::nvfp4_cutlass.PerformanceWarning")

GUARD = 123.0
# Mostly aligned, so that the kernels read the caller's memory and not a copy.
spacing = st.sampled_from([0, 0, 16, 32, 8, 4, 1])
placement = st.tuples(spacing, spacing, spacing)  # storage offset, row padding, batch padding


def placed(tensor, where, fill):
    """`tensor` as a view into a larger buffer of `fill`; returns both."""
    offset, row_padding, batch_padding = where
    batch, rows, cols = tensor.shape
    strides = (rows * (cols + row_padding) + batch_padding, cols + row_padding, 1)
    buffer = tensor.new_full((64 + offset + batch * strides[0] + 64,), fill)
    return buffer.as_strided(tensor.shape, strides, 64 + offset).copy_(tensor), buffer


def draw_operand(draw, kind, shape, device):
    if kind != "nvfp4":
        floats = torch.randn(shape, device=device).to(DTYPES[kind])
        return placed(floats, draw(placement), torch.nan)[0], floats.double()
    data, scales = random_bytes(shape, device, (0x10, 0x40))
    global_scale = torch.rand(draw(st.sampled_from([(1, 1), (shape[0], 1), shape[:2]]))).to(device)
    layout = draw(st.sampled_from(["linear", "blocked"]))
    stored = scales if layout == "linear" else block(scales, 0x7F)[:, None]
    given = nv.NVFP4Tensor(
        placed(data, draw(placement), 0x77)[0],
        placed(stored, draw(placement), 0x7F)[0],
        global_scale,
        layout,
    )
    return given, values_of(data, scales) * global_scale.double()[..., None]


def test_any_arrangement_gives_the_right_product(route, activations):
    # Triton compiles anew for each arrangement.
    many = route.device.type == "cuda" and route.backend != "triton"

    @hypothesis.settings(
        max_examples=200 if many else 8 if route.backend == "triton" else 40,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(st.data())
    def check(data):
        draw, device = data.draw, route.device
        m = draw(st.integers(1, 20) | st.integers(1, 300))
        n = draw(st.integers(1, 300) | st.integers(1, 20).map(lambda n: 16 * n))
        k = draw(st.integers(1, 40)) * draw(st.sampled_from([16, 64]))
        hypothesis.assume(route.takes(activations, m, n, k))
        batch = draw(st.integers(1, 3))
        a, a_values = draw_operand(
            draw, activations, (draw(st.sampled_from([1, batch])), m, k), device
        )
        b, b_values = draw_operand(draw, "nvfp4", (batch, n, k), device)
        dtypes = st.sampled_from(list(DTYPES.values()))
        bias = torch.randn(batch, n, device=device).to(draw(dtypes))
        blank = torch.full((batch, m, n), torch.nan, dtype=draw(dtypes), device=device)
        out, buffer = placed(blank, draw(placement), GUARD)

        route.gemm(a, b, bias=bias, alpha=0.75, out=out)
        assert_product(out, a_values, b_values, 0.75, bias[:, None])
        out.fill_(GUARD)
        assert (buffer == GUARD).all()

    check()
