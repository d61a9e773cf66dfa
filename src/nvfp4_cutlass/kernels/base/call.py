"""One GEMM in the form that every backend takes: out[L, M, N] = a[L, M, K] @ b[L, N, K].mT."""

from collections.abc import Iterator
from dataclasses import dataclass, fields, replace

import torch

from ...formats.dtypes import FLOAT_TYPES
from ...formats.matrix import ALL, Matrix, pieces
from ...runtime.steps import Steps
from ..activation import Activation

GPU_ACTIVATIONS = ("nvfp4", "fp16", "bf16")
FUSED_FEATURES = ("gate", "activation", "residual")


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
    groups: int = 0  # how many there are, if any; m is then the rows of them all

    @property
    def weight_rows(self) -> int:
        return self.n * (2 if "gate" in self.features else 1)

    @property
    def is_fused(self) -> bool:
        return not self.features.isdisjoint(FUSED_FEATURES)

    def in_groups(self, groups: int) -> "Problem":
        """Unchanged if there are none."""
        return replace(self, features=self.features | {"groups"}, groups=groups) if groups else self

    def __str__(self) -> str:
        count = f"E={self.groups}" if self.groups else f"L={self.batch}"
        return f"M={self.m}, N={self.n}, K={self.k}, {count} with {self.activations} input"


@dataclass(frozen=True)
class Projection:
    """Weights, with what is applied to their product alone."""

    weights: Matrix
    bias: torch.Tensor | None  # [L, N]
    host_alpha: float

    def part(self, batches: slice, columns: slice) -> "Projection":
        bias = None if self.bias is None else self.bias[batches, columns]
        return Projection(self.weights.part(batches, columns), bias, self.host_alpha)


@dataclass(frozen=True)
class Groups:
    """a and out have one batch, and each row of out is a product with one batch of the weights.

    Which one is given by `ends`, by `tiles` or by `ids`. Every grouped backend takes the first.
    """

    ends: torch.Tensor | None = None  # int32 [E]; the rows past the last are zeroed
    tiles: torch.Tensor | None = None  # a table for the chosen configuration; see routing.py
    gather: torch.Tensor | None = None  # with tiles: the row of a for each row of out
    ids: torch.Tensor | None = None  # contiguous [T, k]: a row of out for each, and of a for each T


@dataclass(frozen=True)
class Epilogue:
    """What is done to the sums, beside the global scales."""

    bias: torch.Tensor | None = None  # [L, N]
    alpha: torch.Tensor | None = None  # [1, 1]
    gate: Projection | None = None  # `up`: b is then the gate, whose activation multiplies this
    activation: Activation | None = None
    residual: torch.Tensor | None = None  # of out's shape

    def with_bias(self, bias: torch.Tensor | None) -> "Epilogue":
        return replace(self, bias=bias)

    def part(self, batches: slice, tokens: slice, columns: slice) -> "Epilogue":
        return replace(
            self,
            bias=None if self.bias is None else self.bias[batches, columns],
            gate=None if self.gate is None else self.gate.part(batches, columns),
            residual=None if self.residual is None else self.residual[batches, tokens, columns],
        )


@dataclass(frozen=True)
class Call:
    """A field that defaults to None, here or in Epilogue, is a feature: see Backend.features."""

    a: Matrix
    b: Matrix
    out: torch.Tensor
    epilogue: Epilogue
    host_alpha: float  # the product of every multiplier that was given as a number
    groups: Groups | None = None

    @property
    def problem(self) -> Problem:
        batch, m, n = self.out.shape
        is_nvfp4 = self.a.scales is not None or self.a.is_unrounded
        activations = "nvfp4" if is_nvfp4 else FLOAT_TYPES[self.a.data.dtype].name
        features = frozenset(
            field.name
            for holder in (self, self.epilogue)
            for field in fields(holder)
            if field.default is None and getattr(holder, field.name) is not None
        )
        groups = 0 if self.groups is None else len(self.b.data)
        return Problem(m, n, self.b.k, batch, activations, self.out.dtype, features, groups)

    def aligned(self, steps: Steps, code_bytes: int, scale_bytes: int) -> "Call":
        epilogue = self.epilogue
        if gate := epilogue.gate:
            up = gate.weights.in_layout(steps, self.b.layout)
            up = up.aligned(steps, "weights", code_bytes, scale_bytes)
            epilogue = replace(epilogue, gate=replace(gate, weights=up))
        return replace(
            self,
            epilogue=epilogue,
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
            epilogue=self.epilogue.part(batches, tokens, columns),
        )

    def of_group(self, group: int, rows: slice = ALL) -> "Call":
        """The plain call that fills these rows from one batch of the weights."""
        batches = slice(group, group + 1)
        return replace(
            self,
            a=self.a.part(ALL, rows),
            b=self.b.part(batches, ALL),
            out=self.out[:, rows],
            epilogue=self.epilogue.part(batches, rows, ALL),
            groups=None,
        )

    def plain_products(self, outs: torch.Tensor) -> Iterator["Call"]:
        """With b, and under a gate with `up`, each as far as its bias. They fill `outs`."""
        own, gate = Projection(self.b, self.epilogue.bias, self.host_alpha), self.epilogue.gate
        for each, out in zip([own] if gate is None else [own, gate], outs, strict=True):
            epilogue = Epilogue(each.bias, self.epilogue.alpha)
            yield Call(self.a, each.weights, out, epilogue, each.host_alpha)

    def by_outputs(self, values: int) -> Iterator["Call"]:
        """Parts with all the columns, and about `values` outputs at most."""
        p = self.problem
        return (self.part(*piece) for piece in pieces(p.batch, p.m, p.n, values))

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
