"""Compiles what lies between a step's products. Layers repeat, so few segments are distinct."""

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
_LONGEST_SORT = 512  # that the compiler writes its own kernel for
_compiled: dict[object, Callable[..., Any]] = {}


def _compile(segment: GraphModule) -> Callable[..., Any]:
    return torch.compile(segment.forward, fullgraph=True, dynamic=False, options=_OPTIONS)


def _launcher(segment: GraphModule) -> Callable[..., Any]:
    def run_segment(*inputs: torch.Tensor) -> Any:
        key = segment.code, *((t.shape, t.stride(), t.dtype, t.device) for t in inputs)
        if key not in _compiled:
            _compiled[key] = _compile(copy.deepcopy(segment))  # torch limits each one's variants
        return _compiled[key](*inputs)

    return run_segment


def _is_launch(node: Node) -> bool:
    return node.target in LAUNCHES or getattr(node.target, "namespace", "") == "nvfp4_cutlass"


def _computes(node: Node) -> bool:
    return node.target is not operator.getitem and not getattr(node.target, "is_view", False)


def _outline(graph: Graph, nodes: list[Node]) -> None:
    """Puts one call in the place of these."""
    inside = set(nodes)
    inputs = [*dict.fromkeys(a for n in nodes for a in n.all_input_nodes if a not in inside)]
    outputs = [node for node in nodes if not inside.issuperset(node.users)]
    # With new names, so that equal segments have equal code.
    own = Graph()
    twins = {node: own.placeholder(f"input_{index}") for index, node in enumerate(inputs)}
    for node in nodes:
        args, keywords = map_arg((node.args, node.kwargs), twins.__getitem__)
        twins[node] = own.create_node(node.op, node.target, args, keywords)
    own.output(tuple(twins[node] for node in outputs))
    with graph.inserting_before(nodes[0]):
        call = graph.call_function(_launcher(GraphModule({}, own)), tuple(inputs))
        for index, node in enumerate(outputs):
            node.replace_all_uses_with(graph.call_function(operator.getitem, (call, index)))
    for node in reversed(nodes):
        graph.erase_node(node)


def _top_by_sorting(values: torch.Tensor, count: int) -> tuple[torch.Tensor, ...]:
    return tuple(
        each[..., :count].contiguous() for each in values.sort(descending=True, stable=True)
    )


def _sort_in_place_of_topk(graph: Graph) -> None:
    """A router's topk is two slow launches of torch's, where a sort joins the softmax's kernel."""
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.topk.default):
        args: Any = (*node.args, *(-1, True)[len(node.args) - 2 :])
        values, count, axis, largest = args[:4]
        shape = values.meta["val"].shape if "val" in values.meta else (math.inf,)
        if (
            largest
            and axis in (-1, len(shape) - 1)
            and shape[-1] <= _LONGEST_SORT
            and not node.kwargs
        ):
            node.target, node.args = _top_by_sorting, (values, count)


def compile_segments(traced: GraphModule) -> None:
    graph = traced.graph
    _sort_in_place_of_topk(graph)
    first = next(node for node in graph.nodes if node.op == "call_function")
    for node in [*graph.nodes]:
        if node.op == "get_attr":
            first.prepend(node)
        elif node.target is torch.ops.aten.index_copy_.default:
            node.replace_all_uses_with(node.args[0])  # so that no segment returns the cache
        elif node.target is operator.getitem:
            node.args[0].append(node)  # so that only tensors pass between segments
    calls = [node for node in graph.nodes if node.op == "call_function"]
    for is_launch, run in [(key, [*run]) for key, run in itertools.groupby(calls, _is_launch)]:
        if not is_launch and sum(map(_computes, run)) > 1:
            _outline(graph, run)
    traced.recompile()
