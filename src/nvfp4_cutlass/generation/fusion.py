"""Fuses a trace's products by their data flow: gate with up, q with k and v, and residuals."""

import functools
import itertools
import operator
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from ..ops.fp8 import Fp8Linear
from ..ops.linear import Linear
from ..runtime.device import gpu_of
from . import attention_fusion, delta_rule_fusion, norm_fusion, products
from .joined_weights import JoinedWeights
from .patterns import are_alike, count_writes, value_of

aten = torch.ops.aten
_LINEAR = torch.ops.nvfp4_cutlass.linear.default
_OPERANDS = {_LINEAR: Linear, torch.ops.nvfp4_cutlass.fp8_linear.default: Fp8Linear}
_PER_LAYER = ("weight", "weight_scale", "weight_scales", "weight_global_scale", "bias")
_LAUNCHES = [
    launch
    for module in (products, attention_fusion, norm_fusion, delta_rule_fusion)
    for launch in module.LAUNCHES
]


def is_launch(node: Any) -> bool:
    """Returns whether the node runs one of our kernels."""
    target = getattr(node, "target", None)
    return target in _LAUNCHES or getattr(target, "namespace", "") == "nvfp4_cutlass"


def _operands(node: Any) -> Any:
    """Returns a layer's operands by name, with nodes in place of its tensors."""
    return _OPERANDS[node.target](*node.args)


def _fields(node: Any) -> tuple[Any, ...]:
    return tuple(_operands(node))


def _is_fusable(node: Any) -> bool:
    """Returns whether the node is an NVFP4 layer that keeps its type and has one reader."""
    if not isinstance(node, Node) or node.target is not _LINEAR or len(node.users) != 1:
        return False
    return value_of(node).dtype is value_of(_operands(node).input).dtype


def _activation(node: Any) -> str | None:
    if not isinstance(node, Node) or len(node.users) > 1:
        return None
    if node.target is aten.gelu.default:
        return "gelu_tanh" if node.kwargs.get("approximate") == "tanh" else "gelu"
    return "silu" if node.target is aten.silu.default else None


class _Fuser:
    def __init__(
        self, traced: GraphModule, weights: Sequence[torch.Tensor], joined: JoinedWeights
    ) -> None:
        self._traced, self._graph, self._joined = traced, traced.graph, joined
        self._weights = dict(zip(self._graph.find_nodes(op="placeholder"), weights, strict=False))
        self._writes_before = count_writes(self._graph)

    def _replace(self, node: Node, others: list[Node], function: Any, *args: Any) -> None:
        if len({self._writes_before[each] for each in (node, *others)}) == 1:
            node.target, node.args = function, args
            for each in others:
                self._graph.erase_node(each)

    def _shared(self, node: Node) -> tuple[Any, ...]:
        """Returns what layers must share to be one product: an input, and how they read it."""
        fields = _operands(node)._asdict()
        if (scale := self._weights.get(fields.get("input_scale"))) is not None:
            fields["input_scale"] = self._joined.assume_value_of(scale)
        return tuple((name, value) for name, value in fields.items() if name not in _PER_LAYER)

    def drop_copies(self) -> None:
        """Removes what dropout leaves outside training: a copy of a product."""
        for node in self._graph.find_nodes(op="call_function", target=aten.clone.default):
            if _is_fusable(node.args[0]):
                node.replace_all_uses_with(node.args[0])
                self._graph.erase_node(node)

    def fuse_gates(self) -> None:
        for node in self._graph.find_nodes(op="call_function", target=aten.mul.Tensor):
            for act, up in itertools.permutations(node.args):
                if (name := _activation(act)) and all(map(_is_fusable, (act.args[0], up))):
                    gate = act.args[0]
                    if self._shared(gate) == self._shared(up) and are_alike(act, up):
                        args = _fields(gate), _fields(up), name
                        self._replace(node, [act, gate, up], products.gated, *args)

    def fuse_quantizing(self) -> None:
        """Lets a W4A4 gate write its reader's NVFP4 input, where an epilogue is able to."""
        for node in self._graph.find_nodes(op="call_function", target=products.gated):
            gate: Any = node.args[0]
            down = next(iter(node.users))
            if len(node.users) == 1 and _is_fusable(down) and Linear(*gate).quantizes:
                layer = _operands(down)
                scale = self._weights.get(layer.input_scale)
                if scale is not None and (gpu := gpu_of(scale.device)) and gpu.has_cutlass_fp4:
                    last = tuple(layer._replace(input=None))
                    self._replace(down, [node], products.quantized_mlp, *node.args, last)

    def fuse_residuals(self) -> None:
        for node in self._graph.find_nodes(op="call_function", target=aten.add.Tensor):
            if node.kwargs or not are_alike(*node.args):
                continue
            # The next norm adds for a W4A4 layer, which then can still quantize in its own launch.
            layers: Any = [a for a in node.args if _is_fusable(a) and not _operands(a).quantizes]
            if layers and (others := [arg for arg in node.args if arg is not layers[-1]]):
                fields = _fields(layers[-1])
                self._replace(node, layers[-1:], products.with_residual, fields, others[0])

    def fuse_siblings(self) -> None:
        """Makes one product of layers that differ only in their weights, such as q, k and v."""
        sets = defaultdict(list)
        for node in filter(self._is_joinable, self._graph.nodes):
            sets[self._shared(node), self._writes_before[node]].append(node)
        siblings = [nodes for nodes in sets.values() if len(nodes) > 1]
        allowed = self._joined.joinable([[*self._matrices(nodes).values()] for nodes in siblings])
        for nodes in itertools.compress(siblings, allowed):
            with self._graph.inserting_before(nodes[0]):
                self._join(nodes)
            for node in nodes:
                self._graph.erase_node(node)

    def _of_each(self, nodes: list[Any], field: str) -> list[Any]:
        return [self._weights.get(getattr(_operands(node), field)) for node in nodes]

    def _matrices(self, nodes: list[Any]) -> dict[str, list[torch.Tensor]]:
        fields = [
            name for name in ("weight", "weight_scales") if name in _operands(nodes[0])._fields
        ]
        return {field: self._of_each(nodes, field) for field in fields}

    def _is_joinable(self, node: Node) -> bool:
        if node.target not in _OPERANDS:
            return False
        layer = _operands(node)
        own = [each for each in layer._replace(input=None) if isinstance(each, Node)]
        # A weight that is used twice cannot lie beside two sets of siblings in memory.
        if not all(each in self._weights and len(each.users) == 1 for each in own):
            return False
        rows = len(self._weights[layer.weight])
        if isinstance(layer, Fp8Linear):
            return self._weights[layer.weight_scale].shape in ((1, 1), (rows, 1))
        return not (layer.layout == "blocked" and rows % 128)

    def _join(self, nodes: list[Any]) -> None:
        of_each, joined = functools.partial(self._of_each, nodes), self._joined

        def constant(tensor: torch.Tensor | None) -> Node | None:
            if tensor is None:
                return None
            self._traced.register_buffer(f"joined_{id(tensor)}", tensor)
            return self._graph.get_attr(f"joined_{id(tensor)}")

        sizes, first = [len(data) for data in of_each("weight")], _operands(nodes[0])
        new: dict[str, Any] = {
            n: joined.matrix(parts) for n, parts in self._matrices(nodes).items()
        }
        new["bias"] = joined.vector(of_each("bias"), sizes)
        if isinstance(first, Fp8Linear):
            scales = joined.vector(of_each("weight_scale"), sizes)
            assert scales is not None
            new["weight_scale"] = scales[:, None]
        else:
            new["weight_global_scale"] = joined.vector(of_each("weight_global_scale"), sizes)
        operands: Any = first._replace(**{name: constant(each) for name, each in new.items()})
        call = self._graph.call_function
        product = call(nodes[0].target, tuple(operands))
        value = nodes[0].meta["val"]
        product.meta["val"] = value.new_empty(*value.shape[:-1], sum(sizes))
        pieces = call(aten.split_with_sizes.default, (product, sizes, -1))
        for index, node in enumerate(nodes):
            # What follows may view it as contiguous. The compiler leaves out the copy.
            piece = call(operator.getitem, (pieces, index))
            keywords: Any = {"memory_format": torch.contiguous_format}
            copy = call(aten.clone.default, (piece,), keywords)
            piece.meta["val"] = copy.meta["val"] = node.meta["val"]
            copy.meta["is_sibling"] = True
            node.replace_all_uses_with(copy)


def fuse(traced: GraphModule, weights: Sequence[torch.Tensor], joined: JoinedWeights) -> None:
    """Rewrites the graph in place. `weights` are the values of its first inputs."""
    fuser = _Fuser(traced, weights, joined)
    fuser.drop_copies()
    fuser.fuse_gates()
    fuser.fuse_quantizing()
    fuser.fuse_siblings()
    fuser.fuse_residuals()
    norm_fusion.fuse(traced.graph, is_launch)
    attention_fusion.fuse(traced.graph, is_launch)
    delta_rule_fusion.fuse(traced.graph)
