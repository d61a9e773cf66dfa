"""Traces a transformers model's call for one new token into a graph of operators."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig
from transformers.masking_utils import sdpa_mask

from ..ops.attention import attend, span_of

_ATTENTION = "nvfp4_cutlass_step"
MODULE_TABLES = ("_modules", "_parameters", "_buffers")
Tensors = list[torch.Tensor]


class UnsupportedError(Exception):
    """The model cannot be captured. The message follows "generate() is not sped up, because"."""


def _attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Any,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    unknown = {name for name, given in others.items() if isinstance(given, torch.Tensor)}
    if unknown := unknown - {"position_ids"}:
        raise UnsupportedError(f"its attention takes {min(unknown)}")
    size = (len(key), 1, 1, key.shape[2])
    if attention_mask is None or attention_mask.dtype != torch.bool or attention_mask.shape != size:
        raise UnsupportedError("its attention has a mask of its own")
    if not hasattr(attention_mask, "with_span"):  # Layers that share a mask share this work.
        mask = attention_mask[:, 0, 0].contiguous()
        attention_mask.with_span = mask, span_of(mask)
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    mask, span = attention_mask.with_span
    query = query[:, :, 0].contiguous()
    return attend(query, key, value, mask, span, s_aux, scale, float(softcap or 0))[:, None], None


def weights_of(model: torch.nn.Module) -> Tensors:
    return [*model.parameters(), *model.buffers()]


def attribute_tensors_of(model: torch.nn.Module) -> Iterator[torch.Tensor]:
    """Yields the tensors that modules keep as plain attributes, and may replace for each prompt."""
    for module in model.modules():
        yield from (value for value in vars(module).values() if isinstance(value, torch.Tensor))


def _copy_for_tracing(model: Any, stand_ins: dict[int, torch.Tensor]) -> Any:
    """Returns a copy with these tensors and our attention, so that tracing leaves `model` alone."""
    copies = {id(module): object.__new__(type(module)) for module in model.modules()}
    replacements, configs = copies | stand_ins, dict[int, Any]()

    def copy_of(value: Any) -> Any:
        if isinstance(value, PreTrainedConfig):
            config = copy.deepcopy(value, configs)
            config._attn_implementation = _ATTENTION
            return config
        return replacements.get(id(value), value)

    for module in model.modules():
        own = vars(copies[id(module)])
        own.update({name: copy_of(value) for name, value in vars(module).items()})
        for table in MODULE_TABLES:
            own[table] = {name: copy_of(value) for name, value in own[table].items()}
        own.pop("forward", None)  # accelerate sets one that is bound to the original module.
    return copies[id(model)]


def trace(
    model: Any, call: Callable[[Any, Tensors], torch.Tensor], inputs: Tensors
) -> torch.fx.GraphModule:
    """Traces `call(model, inputs)`. The graph takes the weights, attribute tensors and `inputs`."""
    AttentionInterface.register(_ATTENTION, _attention)
    AttentionMaskInterface.register(_ATTENTION, sdpa_mask)
    held = [*weights_of(model), *attribute_tensors_of(model)]

    def on_copy(*given: torch.Tensor) -> torch.Tensor:
        stand_ins = dict(zip(map(id, held), given, strict=False))
        return call(_copy_for_tracing(model, stand_ins), [*given[len(held) :]])

    try:
        traced = make_fx(on_copy, tracing_mode="fake")(*(t.detach() for t in (*held, *inputs)))
    except GuardOnDataDependentSymNode as error:
        raise UnsupportedError("its forward waits for the GPU, to take a branch") from error
    traced.graph.eliminate_dead_code()
    _move_constants(traced)
    _refuse_host_work(traced.graph, inputs[0].device)
    return traced


def _move_constants(traced: torch.fx.GraphModule) -> None:
    """Makes each torch.tensor(...) a buffer, as a CUDA graph cannot copy from the host."""
    known: dict[torch.fx.Node, torch.Tensor] = {}
    copies = ("aten.lift_fresh_copy.default", "aten._to_copy.default")
    for node in [*traced.graph.nodes]:
        if node.op == "get_attr":
            known[node] = getattr(traced, node.target)
        elif str(node.target) in copies and node.args[0] in known:
            known[node] = node.target(known[node.args[0]], **node.kwargs)
            traced.register_buffer(node.name, known[node])
            with traced.graph.inserting_before(node):
                constant = traced.graph.get_attr(node.name)
            # The buffer is cloned, because the model may write to the result.
            node.target, node.args, node.kwargs = torch.ops.aten.clone.default, (constant,), {}
    traced.graph.eliminate_dead_code()


def _refuse_host_work(graph: torch.fx.Graph, device: torch.device) -> None:
    waiting = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    for node in graph.nodes:
        value = node.meta.get("val")
        is_tensor = isinstance(value, torch.Tensor)
        has_known_shape = is_tensor and all(isinstance(size, int) for size in value.shape)
        if waiting & {*getattr(node.target, "tags", ())} and not has_known_shape:
            raise UnsupportedError(f"its forward waits for the GPU, in {node.target}")
        if is_tensor and node.users and value.ndim and value.device != device:
            raise UnsupportedError(f"its forward uses both {value.device} and {device}")
