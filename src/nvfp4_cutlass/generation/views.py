"""Restates the views for which the compiler would ask whether the batch is 1.

It would then compile that case apart, and the first larger batch would wait for it again.
"""

from typing import Any

import torch
from torch.fx import Graph, Node

from .patterns import RESHAPES, is_same_shape, value_of
from .sizes import varies

aten = torch.ops.aten
_CONTIGUOUS: Any = {"memory_format": torch.contiguous_format}


def _is_rows(node: Node) -> bool:
    """Returns whether the node is a matrix of which only the number of rows varies."""
    return [*map(varies, getattr(value_of(node), "shape", ()))] == [True, False]


def _works_on_rows(node: Node) -> bool:
    if node.target is aten.mean.dim:
        return node.args[1] == [-1]  # Axis 1 would be the heads', once they are kept apart.
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
    return is_pointwise or node.target is aten._to_copy.default


def _views_into_rows(view: Node) -> list[Node]:
    """Returns all views that feed the same work on rows, or none if other code sees those rows."""
    rows = value_of(view).shape[:1]

    def has_the_rows(node: Node) -> bool:
        return _is_rows(node) and is_same_shape(value_of(node).shape[:1], rows)

    region, pending = set[Node](), [view]
    while pending:
        if (node := pending.pop()) in region:
            continue
        region.add(node)
        if node.target not in RESHAPES:
            if not (has_the_rows(node) and _works_on_rows(node)):
                return []
            pending += filter(has_the_rows, node.all_input_nodes)
        pending += [user for user in node.users if user.target not in RESHAPES]
    return [node for node in region if node.target in RESHAPES]


def _keep_heads_apart(graph: Graph) -> None:
    """Makes a view [batch * heads, size] into [batch, heads, size], as for a norm of each head."""
    for view in graph.nodes:
        if view.target in RESHAPES and _is_rows(view):
            heads = int(value_of(view).shape[0].node.expr.as_coeff_Mul()[0])
            for each in _views_into_rows(view) if heads > 1 else ():
                each.args = each.args[0], [-1, heads, int(value_of(each).shape[1])]


def _copy_broadcasts(graph: Graph) -> None:
    """Copies a broadcast that gains an axis for a cast, as an image model's positions do.

    The copy costs nothing, because it fuses with the cast.
    """
    for node in graph.find_nodes(op="call_function", target=aten.unsqueeze.default):
        source = value_of(node.args[0])
        is_cast = [*node.users] == [node.next] and node.next.target is aten._to_copy.default
        if is_cast and source is not None and any(is_same_shape([n], [0]) for n in source.stride()):
            with graph.inserting_before(node):
                copy = graph.call_function(aten.clone.default, node.args[:1], _CONTIGUOUS)
            node.update_arg(0, copy)


def restate_views(graph: Graph) -> None:
    _keep_heads_apart(graph)
    _copy_broadcasts(graph)
