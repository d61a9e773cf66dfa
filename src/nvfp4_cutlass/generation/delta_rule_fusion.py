"""Gives a gated delta net's recurrent step to our kernel, which updates the state in place."""

from typing import Any

import torch
from torch.fx import Graph, Node

from ..ops import delta_rule
from .patterns import arguments, count_writes, is_same_shape, is_write, value_of

aten = torch.ops.aten
LAUNCHES = (delta_rule.step,)
_KEY_AXIS, _VALUE_AXIS = 2, 3  # These are axes of the state, which is [B, H, K, V].


def _before_unsqueeze(axis: int, node: Any) -> Any:
    """Returns the tensor to which the node adds this axis of the state."""
    source, added = arguments(node, aten.unsqueeze.default, 2)
    return source if added in (axis, axis - 4) else None


def _state_and_vector(node: Any) -> tuple[Any, Any]:
    """Recognizes the product of a vector [B, H, K] with a state."""
    products, axes = arguments(node, aten.sum.dim_IntList, 2)
    state, vector = arguments(products, aten.mul.Tensor, 2)
    is_match = axes in ([_KEY_AXIS], [_KEY_AXIS - 4])
    return (state, _before_unsqueeze(_VALUE_AXIS, vector)) if is_match else (None, None)


def _have_their_shapes(operands: tuple[Any, ...]) -> bool:
    values = [*map(value_of, operands)]
    if any(x is None or x.dtype != torch.float32 for x in values) or values[0].ndim != 4:
        return False
    (*heads, keys, size), decays = values[0].shape, values[4].shape[2:]
    wanted = (keys, size), (keys,), (keys,), (size,), decays, (1,)
    fit = (is_same_shape(x.shape, (*heads, *own)) for x, own in zip(values, wanted, strict=True))
    is_short = isinstance(keys, int) and keys <= delta_rule.LONGEST_KEY
    return is_short and all(fit) and any(is_same_shape(decays, (n, 1)) for n in (1, keys))


def _only_feeds(state: Node, out: Node, store: Node, writes: dict[Node, int]) -> bool:
    """Returns whether the state, old or new, reaches the rest of the graph only by those nodes."""
    derived, pending = set[Node](), [state]
    while pending:
        found = {*pending.pop().users} - {out, store} - derived
        if any(node > out or is_write(node) or writes[node] != writes[out] for node in found):
            return False
        derived |= found
        pending += found
    return True


def _fuse(out: Node, writes: dict[Node, int]) -> None:
    new, query = _state_and_vector(out)
    decayed, update = arguments(new, aten.add.Tensor, 2)
    state, decay = arguments(decayed, aten.mul.Tensor, 2)
    column, row = arguments(update, aten.mul.Tensor, 2)
    error, beta = arguments(_before_unsqueeze(_KEY_AXIS, row), aten.mul.Tensor, 2)
    value, recalled = arguments(error, aten.sub.Tensor, 2)
    key = _before_unsqueeze(_VALUE_AXIS, column)
    operands = state, query, key, value, decay, beta
    if _state_and_vector(recalled) != (decayed, key) or not _have_their_shapes(operands):
        return
    store = max(state.users)
    is_stored = arguments(store, aten.copy_.default, 2) == (state, new) and not store.users
    if state.op == "placeholder" and is_stored and _only_feeds(state, out, store, writes):
        out.target, out.args = delta_rule.step, operands
        out.graph.erase_node(store)


def fuse(graph: Graph) -> None:
    writes = count_writes(graph)
    for node in graph.find_nodes(op="call_function", target=aten.sum.dim_IntList):
        _fuse(node, writes)
    graph.eliminate_dead_code()
