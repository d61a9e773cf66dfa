"""Joins products in a traced step: gate with up, a product with its residual, and q, k and v."""

import itertools
import operator
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from ..formats.tensor import NVFP4Tensor
from ..ops.gated import gated_gemm
from ..ops.gemm import gemm
from ..ops.linear import Linear
from .joints import Joints

aten = torch.ops.aten
_LINEAR = torch.ops.nvfp4_cutlass.linear.default
_FP8_LINEAR = torch.ops.nvfp4_cutlass.fp8_linear.default
Parts = Sequence[Any]  # of an NVFP4Tensor


def _gated(x: Any, gate: Parts, up: Parts, activation: str, biases: Sequence[Any]) -> Any:
    weights = NVFP4Tensor(*gate), NVFP4Tensor(*up)
    return gated_gemm(x, *weights, activation=activation, gate_bias=biases[0], up_bias=biases[1])


def _with_residual(x: Any, weight: Parts, bias: Any, residual: Any) -> torch.Tensor:
    return gemm(x, NVFP4Tensor(*weight), bias=bias, residual=residual)


LAUNCHES = (_gated, _with_residual)


def _layer(node: Any) -> Linear:
    return Linear(*node.args)


def _parts(layer: Linear) -> Parts:
    return layer.weight, layer.weight_scales, layer.weight_global_scale, layer.layout


def _feeds_only_one(node: Any) -> bool:
    """Whether it is a product with 16-bit activations, whose result one node reads."""
    is_layer = isinstance(node, Node) and node.target is _LINEAR
    return is_layer and len(node.users) == 1 and not _layer(node).quantizes


def _activation(node: Any) -> str | None:
    if not isinstance(node, Node) or len(node.users) > 1:
        return None
    if node.target is aten.gelu.default:
        return "gelu_tanh" if node.kwargs.get("approximate") == "tanh" else "gelu"
    return "silu" if node.target is aten.silu.default else None


class _Fuser:
    def __init__(self, traced: torch.fx.GraphModule, weights: Sequence[torch.Tensor]) -> None:
        self._traced, self._graph = traced, traced.graph
        self._weights = dict(zip(self._graph.find_nodes(op="placeholder"), weights, strict=False))
        # A product never moves past a write, which could be to its input.
        nodes = [*self._graph.nodes]
        writes = (node.op == "call_function" and node.is_impure() for node in nodes)
        self._writes_before = dict(zip(nodes, itertools.accumulate(writes), strict=True))

    def _replace(self, node: Node, others: list[Node], function: Any, *args: Any) -> None:
        if len({self._writes_before[each] for each in (node, *others)}) == 1:
            node.target, node.args = function, args
            for each in others:
                self._graph.erase_node(each)

    def fuse_gates(self) -> None:
        for node in self._graph.find_nodes(op="call_function", target=aten.mul.Tensor):
            for curve, up in itertools.permutations(node.args):
                if (name := _activation(curve)) and all(map(_feeds_only_one, (curve.args[0], up))):
                    a, b = _layer(curve.args[0]), _layer(up)
                    if a.input is b.input and curve.meta["val"].shape == up.meta["val"].shape:
                        args = (a.input, _parts(a), _parts(b), name, (a.bias, b.bias))
                        self._replace(node, [curve, curve.args[0], up], _gated, *args)

    def fuse_residuals(self) -> None:
        for node in self._graph.find_nodes(op="call_function", target=aten.add.Tensor):
            values: list[Any] = [
                arg.meta.get("val") if isinstance(arg, Node) else None for arg in node.args
            ]
            if node.kwargs or any(value is None for value in values):
                continue
            products = [arg for arg in node.args if _feeds_only_one(arg)]
            others = [arg for arg in node.args if products and arg is not products[-1]]
            if others and len({(value.shape, value.dtype) for value in values}) == 1:
                layer = _layer(products[-1])
                args = (layer.input, _parts(layer), layer.bias, others[0])
                self._replace(node, products[-1:], _with_residual, *args)

    def fuse_siblings(self, joints: Joints) -> None:
        sets = defaultdict(list)
        for node in self._graph.nodes:
            if (kind := self._joinable_kind(node)) is not None:
                sets[node.args[0], self._writes_before[node], kind].append(node)
        for (x, _, _), nodes in sets.items():
            if len(nodes) > 1:
                with self._graph.inserting_before(nodes[0]):
                    self._join(x, nodes, joints)
                for node in nodes:
                    self._graph.erase_node(node)

    def _joinable_kind(self, node: Any) -> object:
        if node.target not in (_LINEAR, _FP8_LINEAR):
            return None
        held = [arg for arg in node.args[1:] if isinstance(arg, Node)]
        # Weights that serve twice cannot lie beside two sets of siblings.
        if not all(arg in self._weights and len(arg.users) == 1 for arg in held):
            return None
        rows = len(self._weights[held[0]])
        if node.target is _FP8_LINEAR:
            return "fp8" if self._weights[held[1]].shape in ((1, 1), (rows, 1)) else None
        layer = _layer(node)
        if layer.input_scale is not None or (layer.layout == "blocked" and rows % 128):
            return None
        return node.args[6:]

    def _join(self, x: Node, nodes: list[Any], joints: Joints) -> None:
        def column(index: int) -> list[Any]:
            return [self._weights.get(node.args[index]) for node in nodes]

        def constant(tensor: torch.Tensor | None) -> Node | None:
            if tensor is None:
                return None
            self._traced.register_buffer(f"joint_{id(tensor)}", tensor)
            return self._graph.get_attr(f"joint_{id(tensor)}")

        sizes, target = [len(data) for data in column(1)], nodes[0].target
        data, call = joints.of_weights(column(1)), self._graph.call_function
        if target is _FP8_LINEAR:
            scales, bias = (joints.of_vectors(column(index), sizes) for index in (2, 3))
            assert scales is not None
            tensors = [data, scales[:, None], bias]
        else:
            vectors = (joints.of_vectors(column(index), sizes) for index in (3, 4))
            tensors = [data, joints.of_weights(column(2)), *vectors]
        joint = call(target, (x, *map(constant, tensors), *nodes[0].args[1 + len(tensors) :]))
        pieces = call(aten.split_with_sizes.default, (joint, sizes, -1))
        for index, node in enumerate(nodes):
            # What follows may view it as contiguous. The compiler leaves out the copy.
            piece = call(operator.getitem, (pieces, index))
            keywords: Any = {"memory_format": torch.contiguous_format}
            node.replace_all_uses_with(call(aten.clone.default, (piece,), keywords))


def fuse(traced: torch.fx.GraphModule, weights: Sequence[torch.Tensor], joints: Joints) -> None:
    """`weights` are the graph's first inputs."""
    fuser = _Fuser(traced, weights)
    fuser.fuse_gates()
    fuser.fuse_siblings(joints)
    fuser.fuse_residuals()
