"""Gives the norms between products to our kernel, with the add before and the router after them.

The compiler's kernels would do, but each stalls the products on both sides of it; ours start early.
"""

import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.fx import Graph, Node

from ..formats.dtypes import KERNEL_DTYPES
from ..kernels.decoding import Norm
from ..ops import norm, top_k
from . import patterns
from .patterns import FLOAT_PRODUCTS, RESHAPES, are_alike, arguments, is_call, value_of

aten = torch.ops.aten


def _normalize(x: Any, residual: Any, operands: Any, router: Any) -> Any:
    return norm.normalize(x, residual, Norm(*operands), router)


LAUNCHES = (_normalize, top_k.top_k_of_softmax)


def _unshaped(node: Any) -> Any:
    while is_call(node, *RESHAPES):
        node = node.args[0]
    return node


def _readers(node: Node, views: tuple[Any, ...]) -> Iterator[Node]:
    for user in node.users:
        yield from _readers(user, views) if is_call(user, *views) else [user]


def _replace_with_results(call: Node, nodes: list[Any], writes: dict[Node, int]) -> None:
    """Makes the users of each node, unless it is None, take that result of the call."""
    for index, node in enumerate(nodes):
        if node is not None:
            with call.graph.inserting_after(call):
                result = call.graph.call_function(operator.getitem, (call, index))
            node.replace_all_uses_with(result, propagate_meta=True)
            writes[result] = writes[node]


def _router_after(node: Node, writes: dict[Node, int]) -> tuple[Node | None, Node | None]:
    """Returns the largest small float product with the node, and its weight [E, K]."""
    found: dict[int, Any] = {}
    for product in _readers(node, RESHAPES):
        (weight,) = arguments(arguments(product, aten.mm.default, 2)[1], aten.t.default, 1)
        if getattr(weight, "op", None) == "placeholder" and writes[product] == writes[node]:
            (rows, size), own = value_of(weight).shape, value_of(node)
            is_like = (size, value_of(weight).dtype) == (own.shape[-1], own.dtype)
            if is_like and isinstance(rows, int) and 1 < rows <= top_k.MOST_EXPERTS:
                found[rows] = product, weight
    return found[max(found)] if found else (None, None)


def _fuse_norm(node: Node, writes: dict[Node, int], is_launch: Callable[[Any], bool]) -> None:
    found = patterns.find_norm(node)
    if not found or not are_alike(found.input, node) or writes[found.input] != writes[node]:
        return
    if value_of(node).dtype not in KERNEL_DTYPES or value_of(node).shape[-1] > norm.LONGEST_ROW:
        return
    # Beside other small operators, the compiler's norm takes no launch of its own.
    readers = [*_readers(node, (*RESHAPES, aten.slice.Tensor))]
    if not readers or not all(
        is_launch(each) or is_call(each, *FLOAT_PRODUCTS) for each in readers
    ):
        return
    total, addends = found.input, arguments(found.input, aten.add.Tensor, 2)
    is_sum = all(are_alike(addend, total) for addend in addends)
    inputs = addends if is_sum else (total, None)
    if not any(is_launch(_unshaped(each)) for each in inputs):
        return
    product, router = _router_after(node, writes)
    with node.graph.inserting_after(total):
        call = node.graph.call_function(_normalize, (*inputs, found.operands, router))
    _replace_with_results(call, [node, total if is_sum else None, product], writes)


def _fuse_top_k(node: Any, writes: dict[Node, int]) -> None:
    probabilities, count, *options = node.args
    logits, axis, _ = arguments(probabilities, aten._softmax.default, 3)
    results = {user.args[1]: user for user in node.users}
    if len(results) != 2 or len(node.users) != 2 or node.kwargs or options[1:2] == [False]:
        return
    if not all(patterns.is_last_axis(each, logits) for each in (axis, *options[:1])):
        return
    logits, weights, experts = patterns.uncast(logits), results[0], value_of(logits).shape[-1]
    if not isinstance(experts, int) or experts > top_k.MOST_EXPERTS or count > top_k.MOST_CHOSEN:
        return
    if writes[logits] != writes[node] or value_of(weights).dtype not in KERNEL_DTYPES:
        return
    last: Any = max(weights.users)
    renormalizes = False
    if len(weights.users) == 2 and is_call(last, aten.div_.Tensor, aten.div.Tensor):
        summed, axes, keeps_axis = arguments(last.args[1], aten.sum.dim_IntList, 3)
        is_own_sum = summed is weights is last.args[0] and patterns.is_last_axis(axes, weights)
        renormalizes = bool(is_own_sum and keeps_axis)
    divided = last if renormalizes else None
    weights = divided or weights
    if len(weights.users) == 1 and patterns.uncast(cast := next(iter(weights.users))) is weights:
        weights = cast
    with node.graph.inserting_before(node):
        operands = logits, count, renormalizes, value_of(weights).dtype
        call = node.graph.call_function(top_k.top_k_of_softmax, operands)
    _replace_with_results(call, [weights, results[1]], writes)
    if divided:  # It may be in place, and then it would never count as dead.
        divided.target = aten.div.Tensor


def fuse(graph: Graph, is_launch: Callable[[Any], bool]) -> None:
    writes = patterns.count_writes(graph)
    for node in [*graph.nodes]:
        if is_call(node, aten.mul.Tensor, aten._to_copy.default):
            _fuse_norm(node, writes, is_launch)
        elif is_call(node, aten.topk.default):
            _fuse_top_k(node, writes)
    graph.eliminate_dead_code()
