"""Recognizes norms and rotary in a trace, by their operators.

Casts between float types are looked through, since a fused kernel computes in float32 anyway.
"""

import itertools
import operator
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from ..formats.dtypes import KERNEL_DTYPES

aten = torch.ops.aten
FLOAT_PRODUCTS = (aten.mm.default, aten.addmm.default, aten.bmm.default)
RESHAPES = (aten.view.default, aten._unsafe_view.default)  # A trace records reshape() as these.


def is_write(node: Node) -> bool:
    return node.op == "call_function" and bool(node.is_impure())


def is_view(node: Node) -> bool:
    return node.target is operator.getitem or getattr(node.target, "is_view", False)


def count_writes(graph: Graph) -> dict[Node, int]:
    """Returns how many writes there are up to each node. A read must not move past a write."""
    nodes = [*graph.nodes]
    return dict(zip(nodes, itertools.accumulate(map(is_write, nodes)), strict=True))


def value_of(node: Any) -> Any:
    """Returns the node's stand-in tensor, or None if it is no tensor."""
    value = getattr(node, "meta", {}).get("val")
    return value if isinstance(value, torch.Tensor) else None


def is_same_shape(a: Any, b: Any) -> bool:
    return len(a) == len(b) and statically_known_true(sym_eq(tuple(a), tuple(b)))


def are_alike(a: Any, b: Any) -> bool:
    """Returns whether two arguments are tensors of the same type and shape, at any size."""
    x, y = value_of(a), value_of(b)
    return (
        x is not None and y is not None and x.dtype == y.dtype and is_same_shape(x.shape, y.shape)
    )


def is_call(node: Any, *targets: Any) -> bool:
    return isinstance(node, Node) and node.target in targets


def uncast(node: Any) -> Any:
    while is_call(node, aten._to_copy.default, aten.alias.default):
        if not {value_of(node).dtype, value_of(node.args[0]).dtype} <= {*KERNEL_DTYPES}:
            break
        node = node.args[0]
    return node


def arguments(node: Any, target: Any, count: int) -> Any:
    """Returns the `count` arguments of a call of `target`, or as many Nones for any other node."""
    node = uncast(node)
    is_match = is_call(node, target) and len(node.args) == count and not node.kwargs
    return node.args if is_match else (None,) * count


def is_last_axis(axis: Any, node: Any) -> bool:
    """Returns whether `axis`, which may be in a list, names only the node's last."""
    axes = [*axis] if isinstance(axis, list | tuple) else [axis]
    return value_of(node) is not None and axes in ([-1], [value_of(node).ndim - 1])


def _either_way(node: Any, target: Any) -> Any:
    return itertools.permutations(arguments(node, target, 2))


class FoundNorm(NamedTuple):
    input: Node
    operands: tuple[Node, float, float]  # These make a Norm.


def _epsilon_of(scale: Any, x: Node) -> float | None:
    """Returns epsilon if `scale` is 1 / sqrt(mean(x^2) + epsilon)."""
    base, exponent = arguments(scale, aten.pow.Tensor_Scalar, 2)
    radicand = base if exponent == -0.5 else arguments(scale, aten.rsqrt.default, 1)[0]
    mean, epsilon = arguments(radicand, aten.add.Tensor, 2)
    squares, axes, keeps_axis = arguments(mean, aten.mean.dim, 3)
    base, exponent = arguments(squares, aten.pow.Tensor_Scalar, 2)
    is_match = uncast(base) is x and exponent == 2 and keeps_axis and is_last_axis(axes, x)
    return float(epsilon) if is_match and isinstance(epsilon, int | float) else None


def find_norm(node: Node) -> FoundNorm | None:
    """Recognizes an RMS norm whose weight is an input of the graph."""
    for scaled, factors in _either_way(node, aten.mul.Tensor):
        weight, offset = arguments(factors, aten.add.Tensor, 2)
        if not isinstance(offset, int | float):
            weight, offset = factors, 0
        weight = uncast(weight)
        if getattr(weight, "op", None) != "placeholder":
            continue
        for x, scale in _either_way(scaled, aten.mul.Tensor):
            epsilon = _epsilon_of(scale, x := uncast(x))
            if epsilon is not None and is_same_shape(
                value_of(weight).shape, value_of(x).shape[-1:]
            ):
                return FoundNorm(x, (weight, float(offset), epsilon))
    return None


class FoundRotary(NamedTuple):
    input: Node
    cos: Node  # [B, T, R]
    sin: Node


def _columns_of(node: Any) -> tuple[Any, range]:
    """Returns the tensor of which the node is a slice along the last axis, and that slice."""
    node = uncast(node)
    size = None if value_of(node) is None or not value_of(node).ndim else value_of(node).shape[-1]
    if not isinstance(size, int):
        return None, range(0)
    source, axis, start, stop = arguments(node, aten.slice.Tensor, 4)
    if not is_last_axis(axis, source) or not isinstance(start, int) or not isinstance(stop, int):
        return node, range(size)
    source, columns = _columns_of(source)
    return source, columns[start:stop]


def _side_by_side(node: Any) -> Any:
    parts, axis = arguments(node, aten.cat.default, 2)
    return parts if is_last_axis(axis, node) and len(parts or ()) == 2 else (None, None)


def find_rotary(node: Node, head_axis: int) -> FoundRotary | None:
    """Recognizes x * cos + rotate_half(x) * sin, on all of each head or on its first values."""
    turned, rest = _side_by_side(node)
    straight, crossed = arguments(turned or node, aten.add.Tensor, 2)
    (own, cos), (halves, sin) = (arguments(x, aten.mul.Tensor, 2) for x in (straight, crossed))
    negated, first = _side_by_side(halves)
    (second,) = arguments(negated, aten.neg.default, 1)
    x, columns = _columns_of(own)
    if x is None or value_of(x).ndim != 4 or len(columns) % 2:
        return None
    size, half, whole = len(columns), len(columns) // 2, value_of(x).shape[-1]
    found = [*map(_columns_of, (own, first, second))]
    found.append(_columns_of(rest) if turned else (x, range(0)))
    wanted = [(x, range(*ends)) for ends in ((size,), (half,), (half, size), (size, whole))]
    tables = [arguments(table, aten.unsqueeze.default, 2) for table in (cos, sin)]
    for table, axis in tables:
        if axis != head_axis or value_of(table).ndim != 3 or value_of(table).shape[2] != size:
            return None
    return FoundRotary(x, tables[0][0], tables[1][0]) if found == wanted else None
