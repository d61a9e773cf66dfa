"""Compiles the operators between a trace's products. Layers repeat, so few segments differ."""

import copy
import itertools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node, map_arg

from .fusion import LAUNCHES

# Coordinate descent also lets the compiler write its own kernels for products with one token.
# Combo kernels run independent pieces, such as those for q, k and v, as one launch.
_OPTIONS: Any = {"coordinate_descent_tuning": True, "combo_kernels": True}
_LONGEST_SORT = 512  # The compiler writes its own kernel for a sort up to this long.
_compiled: dict[object, Callable[..., Any]] = {}


def _compile(segment: GraphModule) -> Callable[..., Any]:
    return torch.compile(segment.forward, fullgraph=True, dynamic=False, options=_OPTIONS)


def _launcher(segment: GraphModule) -> Callable[..., Any]:
    def run_segment(*inputs: torch.Tensor) -> Any:
        key = segment.code, *((t.shape, t.stride(), t.dtype, t.device) for t in inputs)
        if key not in _compiled:
            # Each shape gets a copy, because torch limits how often one function is recompiled.
            _compiled[key] = _compile(copy.deepcopy(segment))
        return _compiled[key](*inputs)

    return run_segment


def _is_launch(node: Node) -> bool:
    return node.target in LAUNCHES or getattr(node.target, "namespace", "") == "nvfp4_cutlass"


def _computes(node: Node) -> bool:
    return node.target is not operator.getitem and not getattr(node.target, "is_view", False)


def _extract_segment(graph: Graph, nodes: list[Node]) -> None:
    """Replaces the nodes with one call to their compiled form."""
    inside = set(nodes)
    inputs = [*dict.fromkeys(a for n in nodes for a in n.all_input_nodes if a not in inside)]
    outputs = [node for node in nodes if not inside.issuperset(node.users)]
    # The nodes get new names, so that equal segments have equal code.
    own = Graph()
    copies = {node: own.placeholder(f"input_{index}") for index, node in enumerate(inputs)}
    for node in nodes:
        args, keywords = map_arg((node.args, node.kwargs), copies.__getitem__)
        copies[node] = own.create_node(node.op, node.target, args, keywords)
    own.output(tuple(copies[node] for node in outputs))
    with graph.inserting_before(nodes[0]):
        call = graph.call_function(_launcher(GraphModule({}, own)), tuple(inputs))
        for index, node in enumerate(outputs):
            node.replace_all_uses_with(graph.call_function(operator.getitem, (call, index)))
    for node in reversed(nodes):
        graph.erase_node(node)


def _top_by_sorting(values: torch.Tensor, count: int) -> tuple[torch.Tensor, ...]:
    values_and_indices = values.sort(descending=True, stable=True)
    return tuple(each[..., :count].contiguous() for each in values_and_indices)


def _sort_in_place_of_topk(graph: Graph) -> None:
    """Replaces a router's topk, two slow launches, with a sort that fuses with its softmax."""
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.topk.default):
        args: Any = (*node.args, *(-1, True)[len(node.args) - 2 :])
        values, count, axis, largest = args[:4]
        shape = values.meta["val"].shape if "val" in values.meta else (math.inf,)
        is_last_axis = axis in (-1, len(shape) - 1)
        if largest and is_last_axis and shape[-1] <= _LONGEST_SORT and not node.kwargs:
            node.target, node.args = _top_by_sorting, (values, count)


def compile_segments(traced: GraphModule) -> None:
    graph = traced.graph
    _sort_in_place_of_topk(graph)
    first = next(node for node in graph.nodes if node.op == "call_function")
    for node in [*graph.nodes]:
        if node.op == "get_attr":
            first.prepend(node)
        elif node.target is torch.ops.aten.index_copy_.default:
            node.replace_all_uses_with(node.args[0])  # Now no segment returns the cache.
        elif node.target is operator.getitem:
            node.args[0].append(node)  # Now no tuple passes between segments.
    calls = [node for node in graph.nodes if node.op == "call_function"]
    for is_launch, run in [(key, [*run]) for key, run in itertools.groupby(calls, _is_launch)]:
        if not is_launch and sum(map(_computes, run)) > 1:
            _extract_segment(graph, run)
    traced.recompile()
