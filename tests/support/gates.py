"""Inputs for gated_gemm, which are small enough to reach each activation's curved part."""

import torch

import nvfp4_cutlass as nv
from tests.support.oracle import random_operand

ACTIVATIONS = [
    "silu",
    "gelu",
    "gelu_tanh",
    "relu2",
    nv.ClampedSwiGLU(limit=1.5),
    nv.ClampedSwiGLU(1.0, 1.5, up_offset=0),
]


def tokens(kind, shape, device, layout="linear"):
    scale = torch.rand(shape[:-1], device=device) / 3 + 0.1
    return random_operand(kind, shape, device, layout, scale, (0x30, 0x40))
