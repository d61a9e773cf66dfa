"""Tells which of a trace's sizes vary, and takes their arithmetic out of its segments."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .patterns import RESHAPES, value_of

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def varies(size: Any) -> bool:
    """Returns whether a size can differ between runs. The compiler can fail on a fixed symbol."""
    return isinstance(size, torch.SymInt) and not statically_known_true(size == size.node.hint)


def varying_axes(node: Node) -> list[int]:
    value = node.meta.get("val")
    shape = value.shape if isinstance(value, torch.Tensor) else (value,)
    return [axis for axis, size in enumerate(shape) if varies(size)]


def is_number(node: Node) -> bool:
    return isinstance(node.meta.get("val"), _SYMBOLIC)


def _spell_out_views(graph: Graph) -> None:
    """Gives a view its fixed sizes as numbers, and leaves it to infer the one that varies.

    The compiler has a symbol for each input, so it cannot tell which of their ratios are fixed.
    """
    for view in RESHAPES:
        for node in graph.find_nodes(op="call_function", target=view):
            if value_of(node) is None:
                continue
            shape = [-1 if varies(size) else int(size) for size in value_of(node).shape]
            if shape.count(-1) <= 1 and 0 not in shape:
                node.args = node.args[0], shape


def compute_sizes_first(graph: Graph, evaluate: Callable[[Any], Any]) -> None:
    """Computes each symbolic number once, at the start, so that no segment returns one.

    As the graph runs, `evaluate` gives the value of such a number.
    """
    _spell_out_views(graph)
    first = next(node for node in graph.nodes if node.op == "call_function")
    known, new = dict[object, Any](), dict[Node, Any]()
    for node in [*filter(is_number, graph.nodes)]:
        value = node.meta["val"]
        expression = value.node.expr
        if not expression.free_symbols:
            known[expression] = value.node.pytype(expression)
        elif expression not in known:
            with graph.inserting_before(first):
                known[expression] = graph.call_function(_size_getter(evaluate, value))
            known[expression].meta["val"] = value
        new[node] = known[expression]
    for user in {user for node in new for user in node.users}:
        user.args, user.kwargs = map_arg((user.args, user.kwargs), lambda arg: new.get(arg, arg))
    graph.eliminate_dead_code()


def _size_getter(evaluate: Callable[[Any], Any], value: Any) -> Callable[[], Any]:
    def size() -> Any:
        return evaluate(value)

    return size
