"""Names and declares a transformers model's layers for a compressed-tensors checkpoint."""

from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from ..checkpoint.declaration import Declaration, experts_owner
from ..checkpoint.draft import DraftNames
from ..checkpoint.parsers import Parts
from ..checkpoint.rows import select_rows
from ..integrations.transformers.expert_modules import is_experts
from . import servers

if TYPE_CHECKING:
    from ..integrations.transformers.names import StoredNames


def stored_layers(
    names: "StoredNames", name: str, sides: dict[str, Parts]
) -> Iterator[tuple[str, Parts]]:
    """Yields a module's matrices by stored name. Experts come one by one, as in llm-compressor."""
    if "" in sides:
        rows = names.stored_rows(name, sides[""].weight.shape[0])
        for stored, own in rows.items():
            yield stored, select_rows(sides[""], own) if len(rows) > 1 else sides[""]
        return
    for expert in range(sides["up"].weight.shape[0]):
        for side, parts in sides.items():
            one = parts._replace(
                weight=parts.weight[expert],
                input_scale=None if parts.input_scale is None else parts.input_scale[expert, None],
                bias=None if parts.bias is None else parts.bias[expert],
            )
            yield names.expert(name, expert, side), one


def declare_rest(
    declaration: Declaration,
    model: Any,
    quantized: Container[str],
    stored_name: Callable[[str], str],
    unseen: Mapping[str, Sequence[int]],
) -> None:
    """Completes a declaration of the quantized layers with all that a server may take for one.

    Args:
        unseen: by key, the shapes of the float tensors that are not parameters of the model as they
            are stored: a draft head's, and those that transformers rearranges.
    """
    for key, shape in unseen.items():
        name = key.removesuffix(".weight")
        if owner := experts_owner(name):
            declaration.add_float_module(owner)
        elif len(shape) == 3 and name.rpartition(".")[0].endswith("experts"):
            declaration.add_float_module(name.rpartition(".")[0])
        elif len(shape) == 2 and name != key:
            declaration.add_float(name)
    draft = DraftNames(model.config.get_text_config())
    for head in draft.float_heads(unseen, declaration.quantized):
        declaration.add_float_module(head, under_any_prefix=True)

    for name, module in model.named_modules(remove_duplicate=False):
        weight = module._parameters.get("weight")
        is_matrix = weight is not None and weight.ndim == 2
        is_embedding = isinstance(module, torch.nn.Embedding)
        if name in quantized:
            declaration.aliases[stored_name(name)] = name
            if is_embedding or module is model.get_output_embeddings():
                declaration.not_linear.add(stored_name(name))
        elif is_matrix and not is_embedding:  # Routers are among these.
            declaration.add_float(stored_name(name))
            declaration.aliases[stored_name(name)] = name
        elif is_experts(module):
            declaration.add_float_module(stored_name(name))
    for tower in servers.towers(model):
        if any(isinstance(m, torch.nn.Linear) for m in model.get_submodule(tower).modules()):
            declaration.add_float_module(stored_name(tower).split(".")[-1], under_any_prefix=True)
    if model.config.model_type == "blip-2":  # vLLM gives the modules of its tower no prefix.
        declaration.add_float_module(".encoder")
