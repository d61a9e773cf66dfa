"""The modules that quantized weights go into.

While transformers loads the floats, such a module stays in the model without its weight. A buffer
stands for it: its size guides a device map, and where it ends up is where the weight belongs.
"""

from typing import Any

import torch

from ..checkpoint.adapters import Parts
from ..checkpoint.reader import Reader, linear_of
from ..checkpoint.refusals import Refusals
from ..checkpoint.survey import Stored
from ..formats.tensor import NVFP4Tensor
from ..nn.embedding import QuantizedEmbedding
from ..nn.linear import NVFP4Linear

_ROOM = "quantized_weights"
# Linear layers whose owner multiplies by their weight, and never calls them.
NEVER_CALLED = {(f"{kind}MambaMixer", "dt_proj") for kind in ("", "Falcon", "Jamba")}


def mode_of(activations: str, *weights: Parts) -> str:
    if activations != "checkpoint":
        return activations
    is_w4a4 = all(p.is_meant_to_quantize and isinstance(p.weight, NVFP4Tensor) for p in weights)
    return "nvfp4" if is_w4a4 else "16bit"


def succeed(module: torch.nn.Module, layer: torch.nn.Module) -> None:
    """Gives `layer` what must outlive `module`, whose weights are gone."""
    # Such as a norm, which must move and be saved.
    for name, child in module.named_children():
        if [*child.parameters(), *child.buffers()]:
            layer.add_module(name, child)
    pass_hook(module, layer)
    if not isinstance(module, torch.nn.Linear):
        vars(layer)["predecessor"] = module  # for dequantize_model; not as a child


def pass_hook(module: torch.nn.Module, layer: torch.nn.Module) -> None:
    if hook := getattr(module, "_hf_hook", None):  # it brings inputs to this GPU
        from accelerate.hooks import add_hook_to_module, remove_hook_from_module

        remove_hook_from_module(module)
        add_hook_to_module(layer, hook)


class Site:
    replaces: list[str]  # the module's parameters that transformers must not load
    weights: list[Stored]

    def __init__(self, model: Any, name: str) -> None:
        self.model, self.name, self.module = model, name, model.get_submodule(name)
        self.nbytes = 0

    def check(self, reader: Reader, refusals: Refusals) -> None:
        """From the headers. Sets nbytes."""
        raise NotImplementedError

    def build(
        self, reader: Reader, device: torch.device, activations: str, shared: dict[Any, Parts]
    ) -> torch.nn.Module:
        raise NotImplementedError

    def vacate(self, reserves_room: bool) -> None:
        for name in self.replaces:
            # It stays as an attribute, which a model's initializers look at and pass over.
            ghost = self.module._parameters.pop(name).detach()
            ghost._is_hf_initialized = True
            setattr(self.module, name, ghost)
        self.dtype = ghost.dtype
        self.reserve(self.nbytes if reserves_room else 0)

    def reserve(self, nbytes: int) -> None:
        room = torch.empty(nbytes, dtype=torch.uint8, device="meta")
        self.module.register_buffer(_ROOM, room, persistent=False)

    def fill(self, reader: Reader, activations: str, shared: dict[Any, Parts]) -> None:
        device = getattr(self.module, _ROOM).device
        for name in (_ROOM, *self.replaces):
            delattr(self.module, name)
        layer = self.build(reader, device, activations, shared).to(self.dtype).eval()
        succeed(self.module, layer)  # after the cast, since a norm may be kept in fp32
        self.model.set_submodule(self.name, layer)


class DenseSite(Site):
    """A Linear or an Embedding."""

    def __init__(self, model: Any, name: str, stored: Stored) -> None:
        super().__init__(model, name)
        self.replaces, self.weights = ["weight"], [stored]

    def check(self, reader: Reader, refusals: Refusals) -> None:
        (stored,), module = self.weights, self.module
        try:
            parts = reader.outline(stored)
            if type(module) is not torch.nn.Linear and not _is_plain_embedding(module):
                raise ValueError(
                    f"it is quantized, but is a {type(module).__name__} and not a plain Linear or "
                    "Embedding, which is not supported"
                )
            path, _, attribute = self.name.rpartition(".")
            if (owner := type(self.model.get_submodule(path)).__name__, attribute) in NEVER_CALLED:
                raise ValueError(f"it is quantized, but {owner} needs its weight as floats")
            if parts.weight.shape != module.weight.shape:
                shapes = f"{list(parts.weight.shape)}, not {list(module.weight.shape)}"
                raise ValueError(f"its shape contradicts config.json: the weight is {shapes}")
            self.nbytes = parts.weight.nbytes
        except ValueError as error:
            refusals.add_layer(stored.where, error)

    def build(
        self, reader: Reader, device: torch.device, activations: str, shared: dict[Any, Parts]
    ) -> torch.nn.Module:
        (stored,), module = self.weights, self.module
        parts = shared.get((stored, device)) or reader.read(stored)
        parts = parts._replace(weight=parts.weight.to(device))
        if isinstance(module, torch.nn.Embedding):
            shared[stored, device] = parts  # for a tied head
            multiplier = torch.as_tensor(getattr(module, "embed_scale", 1.0))
            if isinstance(getattr(module, "embed_scale", None), torch.Tensor):
                multiplier = multiplier.to(self.dtype)  # Gemma rounds it first
            return QuantizedEmbedding(parts.weight, module.padding_idx, float(multiplier))
        layer = linear_of(parts, module.bias, device)
        if isinstance(layer, NVFP4Linear):
            layer.activations = mode_of(activations, parts)
        return layer


def _is_plain_embedding(module: Any) -> bool:
    is_scaled = type(module).__name__.endswith("ScaledWordEmbedding")
    is_known = type(module) is torch.nn.Embedding or (is_scaled and hasattr(module, "embed_scale"))
    return is_known and module.max_norm is None
