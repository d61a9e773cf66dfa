"""Compiles the operators between a trace's products. Layers repeat, so few segments differ."""

import contextlib
import copy
import itertools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node, map_arg

from ..runtime.torch_private import mark_dynamic, sizes_of_one_vary
from .fusion import is_launch
from .patterns import FLOAT_PRODUCTS, is_same_shape, is_view, value_of
from .sizes import is_number, varying_axes
from .views import restate_views

# Coordinate descent also lets the compiler write its own kernels for products with one token.
# Combo kernels run independent pieces, such as those for q, k and v, as one launch.
_OPTIONS: Any = {"coordinate_descent_tuning": True, "combo_kernels": True}
_LONGEST_SORT = 512  # The compiler writes its own kernel for a sort up to this long.
_UNRELATED_STRIDE = 16 * 65537
_compiled: dict[object, Callable[..., Any]] = {}


def _compile(segment: GraphModule) -> Callable[..., Any]:
    return torch.compile(segment.forward, fullgraph=True, dynamic=False, options=_OPTIONS)


def _signature(value: Any, varying: list[int]) -> object:
    if not isinstance(value, torch.Tensor):
        return value
    shape = [None if axis in varying else size for axis, size in enumerate(value.shape)]
    return *shape, value.dtype, value.device, None if varying else value.stride()


def _as_input(value: Any, varying: list[int]) -> Any:
    if type(value) is int:
        # The compiler takes a number for a constant, so a size travels as an empty tensor's.
        return torch.empty(value, 0)
    if 0 in varying and len(value) == 1 and not value.is_contiguous():
        # A view of one row has any stride for it, which the compiler must not tie to the others.
        return value.as_strided(value.shape, (_UNRELATED_STRIDE, *value.stride()[1:]))
    return value


def _launcher(
    segment: GraphModule, varying: list[list[int]], has_product: bool
) -> Callable[..., Any]:
    def run_segment(*given: Any) -> Any:
        inputs = [*map(_as_input, given, varying)]
        key = segment.code, *map(_signature, inputs, varying)
        if key not in _compiled:
            # Each shape gets a copy, because torch limits how often one function is recompiled.
            _compiled[key] = _compile(copy.deepcopy(segment))
        for value, axes in zip(inputs, varying, strict=True):
            if axes:
                mark_dynamic(value, axes)
        if not has_product:
            # The compiler can fail if it fixes a size at 1 halfway, so it gets a second try.
            with contextlib.suppress(RuntimeError), sizes_of_one_vary():
                return _compiled[key](*inputs)
        return _compiled[key](*inputs)

    return run_segment


def _is_wide_product(node: Node) -> bool:
    """Returns whether the compiler has a faster kernel of its own if this has only one token."""
    return node.target in FLOAT_PRODUCTS and not is_same_shape(value_of(node).shape[-1:], (1,))


def _is_ours(node: Node) -> bool:
    """Returns whether the node is one of our launches, or takes one of its results."""
    return is_launch(node.args[0] if node.target is operator.getitem else node)


def _computes(node: Node) -> bool:
    return not is_view(node)


def _without_idle_views(nodes: list[Node]) -> list[Node]:
    """Leaves out views that only pass by, on which the compiler could specialize for nothing."""
    idle, pending = {*nodes}, [*filter(_computes, nodes)]
    while pending:
        if (node := pending.pop()) in idle:
            idle.remove(node)
            pending += [*node.all_input_nodes, *node.users]
    return [node for node in nodes if node not in idle]


def _extract_segment(graph: Graph, nodes: list[Node]) -> None:
    """Replaces the nodes with one call to their compiled form."""
    inside = set(nodes)
    inputs = [*dict.fromkeys(a for n in nodes for a in n.all_input_nodes if a not in inside)]
    outputs = [node for node in nodes if not inside.issuperset(node.users)]
    # The nodes get new names, so that equal segments have equal code.
    own = Graph()
    copies = {node: own.placeholder(f"input_{index}") for index, node in enumerate(inputs)}
    for node in inputs:
        if isinstance(node.meta.get("val"), torch.SymInt):
            copies[node] = own.call_method("size", (copies[node], 0))
    for node in nodes:
        args, keywords = map_arg((node.args, node.kwargs), copies.__getitem__)
        copies[node] = own.create_node(node.op, node.target, args, keywords)
    own.output(tuple(copies[node] for node in outputs))
    with graph.inserting_before(nodes[0]):
        launcher = _launcher(
            GraphModule({}, own), [*map(varying_axes, inputs)], any(map(_is_wide_product, nodes))
        )
        call = graph.call_function(launcher, tuple(inputs))
        for index, node in enumerate(outputs):
            result = graph.call_function(operator.getitem, (call, index))
            node.replace_all_uses_with(result, propagate_meta=True)
    for node in reversed(nodes):
        graph.erase_node(node)


def _top_by_sorting(values: torch.Tensor, count: int) -> tuple[torch.Tensor, ...]:
    tops = (each[..., :count] for each in values.sort(descending=True, stable=True))
    # contiguous() would ask whether there is one token, and so compile that case apart.
    return tuple(top.clone(memory_format=torch.contiguous_format) for top in tops)


def _sort_in_place_of_topk(graph: Graph) -> None:
    """Replaces a router's topk, two slow launches, with a sort that fuses with its softmax."""
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.topk.default):
        args: Any = (*node.args, *(-1, True)[len(node.args) - 2 :])
        values, count, axis, largest = args[:4]
        shape = values.meta["val"].shape if "val" in values.meta else (math.inf,)
        is_last_axis = axis in (-1, len(shape) - 1)
        is_short = isinstance(shape[-1], int) and shape[-1] <= _LONGEST_SORT
        if largest and is_last_axis and is_short and not node.kwargs:
            node.target, node.args = _top_by_sorting, (values, count)


def _writes_an_input(node: Node) -> bool:
    is_write = node.target in (torch.ops.aten.index_copy_.default, torch.ops.aten.copy_.default)
    return is_write and getattr(node.args[0], "op", None) == "placeholder"


def compile_segments(traced: GraphModule) -> None:
    """Rewrites the graph in place. Its sizes must be computed first."""
    graph = traced.graph
    _sort_in_place_of_topk(graph)
    restate_views(graph)
    first = next(node for node in graph.nodes if node.op == "call_function")
    for node in [*graph.nodes]:
        if node.op == "get_attr":
            first.prepend(node)
        elif _writes_an_input(node):
            node.replace_all_uses_with(node.args[0])  # Now no segment returns the cache.
        elif node.target is operator.getitem:
            node.args[0].append(node)  # Now no tuple passes between segments.
    calls = [node for node in graph.nodes if node.op == "call_function" and not is_number(node)]
    for is_ours, run in [(key, [*run]) for key, run in itertools.groupby(calls, _is_ours)]:
        if not is_ours and sum(map(_computes, run)) > 1:
            _extract_segment(graph, _without_idle_views(run))
    traced.recompile()
