"""One GEMM in the form that every backend takes: out[L, M, N] = a[L, M, K] @ b[L, N, K].mT."""

from collections.abc import Iterator
from dataclasses import dataclass, fields, replace

import torch

from ..formats.dtypes import FLOAT_TYPES
from ..formats.matrix import ALL, Matrix, pieces
from ..runtime.steps import Steps

GPU_ACTIVATIONS = ("nvfp4", "fp16", "bf16")


@dataclass(frozen=True)
class Problem:
    """What selection knows about a call."""

    m: int
    n: int
    k: int
    batch: int
    activations: str  # "nvfp4", or the name of a float type
    out_dtype: torch.dtype = torch.bfloat16
    features: frozenset[str] = frozenset()  # the optional parts that the call has

    def __str__(self) -> str:
        return f"M={self.m}, N={self.n}, K={self.k}, L={self.batch} with {self.activations} input"


@dataclass(frozen=True)
class Epilogue:
    """What is done to the sums, beside the global scales."""

    bias: torch.Tensor | None = None  # [L, N]
    alpha: torch.Tensor | None = None  # [1, 1]

    def part(self, batches: slice, columns: slice) -> "Epilogue":
        return replace(self, bias=None if self.bias is None else self.bias[batches, columns])


@dataclass(frozen=True)
class Call:
    """A field that defaults to None, here or in Epilogue, is a feature: see Backend.features."""

    a: Matrix
    b: Matrix
    out: torch.Tensor
    epilogue: Epilogue
    host_alpha: float  # the product of every multiplier that was given as a number

    @property
    def problem(self) -> Problem:
        batch, m, n = self.out.shape
        activations = FLOAT_TYPES[self.a.data.dtype].name if self.a.scales is None else "nvfp4"
        features = frozenset(
            field.name
            for holder in (self, self.epilogue)
            for field in fields(holder)
            if field.default is None and getattr(holder, field.name) is not None
        )
        return Problem(m, n, self.b.k, batch, activations, self.out.dtype, features)

    def aligned(self, steps: Steps, code_bytes: int, scale_bytes: int) -> "Call":
        return replace(
            self,
            a=self.a.aligned(steps, "activations", code_bytes, scale_bytes),
            b=self.b.aligned(steps, "weights", code_bytes, scale_bytes),
        )

    def part(self, batches: slice, tokens: slice = ALL, columns: slice = ALL) -> "Call":
        """The call that fills this part of the output."""
        return replace(
            self,
            a=self.a.part(batches, tokens),
            b=self.b.part(batches, columns),
            out=self.out[batches, tokens, columns],
            epilogue=self.epilogue.part(batches, columns),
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
