"""One GEMM in the form that every backend takes: out[L, M, N] = a[L, M, K] @ b[L, N, K].mT."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from ..formats.matrix import ALL, Matrix, address_of, pieces

ACTIVATION_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}
_ACTIVATION_NAMES = {dtype: name for name, dtype in ACTIVATION_DTYPES.items()}
GPU_ACTIVATIONS = ("nvfp4", "fp16", "bf16")


@dataclass(frozen=True)
class Problem:
    """What selection knows about a call."""

    m: int
    n: int
    k: int
    batch: int
    activations: str  # "nvfp4", or a key of ACTIVATION_DTYPES
    out_dtype: torch.dtype = torch.bfloat16

    def __str__(self) -> str:
        return f"M={self.m}, N={self.n}, K={self.k}, L={self.batch} with {self.activations} input"


@dataclass(frozen=True)
class Call:
    a: Matrix
    b: Matrix
    out: torch.Tensor
    bias: torch.Tensor | None  # [L, N]
    alpha: torch.Tensor | None  # [1, 1]
    host_alpha: float  # the product of every multiplier that was given as a number

    @property
    def problem(self) -> Problem:
        batch, m, n = self.out.shape
        activations = _ACTIVATION_NAMES.get(self.a.data.dtype, "nvfp4")
        return Problem(m, n, self.b.k, batch, activations, self.out.dtype)

    def addresses(self) -> list[int]:
        """Of a's three parts, b's three parts, out, bias and alpha; 0 for what is absent."""
        others = map(address_of, (self.out, self.bias, self.alpha))
        return [*self.a.addresses(), *self.b.addresses(), *others]

    def aligned(self, code_bytes: int, scale_bytes: int) -> "Call":
        return replace(
            self,
            a=self.a.aligned("activations", code_bytes, scale_bytes),
            b=self.b.aligned("weights", code_bytes, scale_bytes),
        )

    def part(self, batches: slice, tokens: slice = ALL, columns: slice = ALL) -> "Call":
        """The call that fills this part of the output."""
        return replace(
            self,
            a=self.a.part(batches, tokens),
            b=self.b.part(batches, columns),
            out=self.out[batches, tokens, columns],
            bias=None if self.bias is None else self.bias[batches, columns],
        )

    def by_weights(self, values: int) -> Iterator["Call"]:
        """Parts with about `values` weights at most."""
        p = self.problem
        return (
            self.part(batches, ALL, rows) for batches, rows in pieces(p.batch, p.n, p.k, values)
        )

    def by_tokens(self, values: int) -> Iterator["Call"]:
        """Parts with all the weights, and about `values` activations or outputs at most."""
        p = self.problem
        return (self.part(ALL, rows) for _, rows in pieces(1, p.m, p.batch * max(p.k, p.n), values))
