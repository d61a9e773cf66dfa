"""Random FP8 weights, and the bound on a product with them."""

import math

import torch

from nvfp4_cutlass.formats.fp8 import FP8Tensor
from nvfp4_cutlass.ops import fp8


def random_weight(n, k, block, device, *, powers_of_two=False):
    """Returns a weight with every code but NaN, and the values that it stands for."""
    data = (torch.randint(0, 127, (n, k)) + 128 * torch.randint(0, 2, (n, k))).byte()
    exponents = torch.rand(math.ceil(n / block[0]), math.ceil(k / block[1])) * 4 - 12
    scale = 2 ** (exponents.round() + 3 if powers_of_two else exponents)
    each = scale[torch.arange(n)[:, None] // block[0], torch.arange(k) // block[1]]
    exact = data.view(torch.float8_e4m3fn).double() * each
    return FP8Tensor(data, scale).to(device), exact.to(device)


def assert_product(x, weight, exact, config=None):
    bias = torch.randn(len(exact), device=x.device)
    result = fp8.fp8_linear(x, weight.data, weight.scale, bias, config)
    expected, terms = x.double() @ exact.T + bias, x.double().abs() @ exact.abs().T + bias.abs()
    bound = torch.finfo(x.dtype).eps / 2 * expected.abs() + (x.shape[-1] / 16 + 16) * 2**-23 * terms
    assert result.dtype == x.dtype and ((result - expected).abs() <= bound).all()
    assert torch.equal(result, fp8.fp8_linear(x, weight.data, weight.scale, bias, config))
