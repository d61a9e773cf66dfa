"""Our experts in place of transformers', found by its experts interface."""

import ctypes
import sys
import warnings
from typing import Any

import torch

from ..checkpoint.adapters import Parts, Stacking
from ..checkpoint.experts import Architecture, Slot, StoredExperts
from ..checkpoint.reader import Reader
from ..checkpoint.refusals import Refusals
from ..checkpoint.survey import Stored
from ..errors import PerformanceWarning
from ..formats.tensor import NVFP4Tensor
from ..kernels.activation import NAMED, ClampedSwiGLU, as_options, from_options
from ..nn import sharing
from ..nn.experts import NVFP4Experts
from ..nn.unfused import UnfusedExperts
from .sites import Site

_INTERFACE = ("has_gate", "has_bias", "is_transposed", "is_concatenated")


def _is_llama4(module: torch.nn.Module) -> bool:
    return type(module).__name__ == "Llama4TextExperts"


def is_experts(module: torch.nn.Module) -> bool:
    return _is_llama4(module) or all(hasattr(module, name) for name in _INTERFACE)


def _architecture(module: Any) -> Architecture:
    has_gate, has_bias, is_transposed, is_concatenated = (
        (True, False, True, True)
        if _is_llama4(module)
        else (getattr(module, n) for n in _INTERFACE)
    )
    count, hidden, inner = (module.down_proj.mT if is_transposed else module.down_proj).shape
    stacking = Stacking(is_transposed, not is_concatenated)
    return Architecture(count, hidden, inner, has_gate, has_bias, stacking)


class OwnFunctions:
    """What the replaced module does between and after its products."""

    def __init__(self, module: Any, architecture: Architecture) -> None:
        self._module, self._is_interleaved = module, architecture.stacking.is_interleaved

    def activation(self, first: torch.Tensor, up: torch.Tensor | None = None) -> torch.Tensor:
        module = self._module
        if up is None or _is_llama4(module):
            result = module.act_fn(first) * (1 if up is None else up)
        elif self._is_interleaved:
            result = module._apply_gate(torch.stack((first, up), -1).flatten(-2))
        else:
            result = module._apply_gate(torch.cat((first, up), -1))
        return result  # type: ignore[no-any-return]

    def norm(self, rows: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        return self._module._apply_post_expert_norm(rows, ids)  # type: ignore[no-any-return]


class ExpertsSite(Site):
    def __init__(self, model: Any, name: str) -> None:
        super().__init__(model, name)
        self._stored = StoredExperts(_architecture(self.module))
        wanted = self._stored.architecture
        self.weights = []
        self.replaces = ["gate_up_proj" if wanted.has_gate else "up_proj", "down_proj"]
        self.replaces[:0] = [f"{name}_bias" for name in self.replaces if wanted.has_bias]

    def add(self, slot: Slot, stored: Stored) -> None:
        self._stored.weights.append((slot, stored))
        self.weights.append(stored)

    def check(self, reader: Reader, refusals: Refusals) -> None:
        is_sound = True
        for slot, stored in self._stored.weights:
            try:
                reader.outline(stored, self._stored.stacking(slot, stored))
            except ValueError as error:
                refusals.add_layer(stored.where, error)
                is_sound = False
        try:
            if others := {n for n, _ in self.module.named_parameters(recurse=False)} - {
                *self.replaces
            }:
                raise ValueError(f"experts that have a {min(others)} are not supported")
            if is_sound:
                self.nbytes = self._stored.check(reader)
        except ValueError as error:
            refusals.add_layer(f"layer {self.name!r}", error)

    def vacate(self, reserves_room: bool) -> None:
        super().vacate(reserves_room)
        if _is_llama4(self.module):
            from .llama4 import SparseLlama4Moe

            self.model.get_submodule(self.name.rpartition(".")[0]).__class__ = SparseLlama4Moe

    def fill(self, reader: Reader, activations: str, shared: dict[Any, Parts]) -> None:
        super().fill(reader, activations, shared)
        # Splitting and stacking leave holes in the heap, which glibc would keep.
        if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
            trim(ctypes.c_size_t(0))

    def build(
        self, reader: Reader, device: torch.device, activations: str, shared: dict[Any, Parts]
    ) -> torch.nn.Module:
        sides, module = self._stored.read(reader, device), self.module
        own = OwnFunctions(module, self._stored.architecture)
        has_norm = getattr(module, "has_post_expert_norm", False)
        fp4 = {name: w for name, (w, _) in sides.items() if isinstance(w, NVFP4Tensor)}
        is_plain = len(fp4) == len(sides) and not has_norm and not module.state_dict()
        if is_plain and (activation := self._fused_activation(own)):
            layer = NVFP4Experts(
                fp4.get("gate"),
                fp4["up"],
                fp4["down"],
                activation=activation,
                activations=activations,
                gate_bias=sides["gate"][1] if "gate" in sides else None,
                up_bias=sides["up"][1],
                down_bias=sides["down"][1],
            )
            sharing.note_owned(layer)
            return layer
        if device.type == "cuda" or activations != "16bit":
            warnings.warn(
                f"no fused kernel runs these {type(module).__name__}: they take a launch for each "
                "product, and always 16-bit activations",
                PerformanceWarning,
                stacklevel=1,
            )
        return UnfusedExperts(sides, own.activation, own.norm if has_norm else None)

    def _fused_activation(self, own: OwnFunctions) -> str | ClampedSwiGLU | None:
        """Found by what the module computes: its class and its settings' names prove nothing."""
        wanted = self._stored.architecture
        candidates: list[str | ClampedSwiGLU] = [*NAMED]
        alpha, limit = (
            getattr(self.module, name, None) or getattr(self.module, f"swiglu_{name}", None)
            for name in ("alpha", "limit")
        )
        if wanted.has_gate and alpha and limit:
            candidates.append(ClampedSwiGLU(alpha, limit))
        # Large values show a clamp, and small ones tell the two GELUs apart.
        sizes = torch.tensor([0.3, 1, 2.2, 4, 60, 6e4], dtype=torch.float32, device="cpu")
        pairs = torch.cartesian_prod(*[torch.cat((sizes, -sizes))] * 2)
        inputs = pairs.T[: 1 + wanted.has_gate, :, None].repeat(1, 1, wanted.inner)
        expected = own.activation(*inputs.clone())
        # Far below zero, fp32 has few digits of the gate's share, and `up` magnifies the error.
        allowed = 1e-5 * expected.abs() + 1e-6 * inputs[-1].abs() ** wanted.has_gate
        for each in candidates:
            if ((from_options(*as_options(each))(*inputs) - expected).abs() <= allowed).all():
                return each
        return None
