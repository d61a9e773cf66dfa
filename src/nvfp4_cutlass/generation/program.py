"""Turns a model's call for a step into a program that takes any batch size and cache size."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch.fx import Node

from ..runtime.torch_private import sizes_of_one_vary
from . import fusion, segments
from .attention import TracedAttention
from .joined_weights import JoinedWeights
from .model_copy import ModelCopy
from .model_state import attribute_tensors_of, weights_of
from .patterns import is_view, is_write
from .refusals import UnsupportedError
from .sizes import compute_sizes_first
from .trace import UNKNOWN, Sized, Symbols, sizes_of, trace
from .traced_cache import TracedCache

Inputs = dict[Hashable, Sized]


class Program:
    """`inputs` are a FixedCache's, and the tensors among `keywords` by ("keyword", name)."""

    def __init__(
        self,
        model: Any,
        cache_name: str,
        cache: Any,
        keywords: dict[str, Any],
        inputs: Inputs,
        joined: JoinedWeights,
    ) -> None:
        weights, attributes = weights_of(model), attribute_tensors_of(model)
        held: dict[Hashable, torch.Tensor] = {id(weight): weight for weight in weights}
        held |= {key: tensor.clone() for key, tensor in attributes.items()}
        everything = {key: Sized(tensor) for key, tensor in held.items()} | inputs

        def logits_of(given: dict[Hashable, Any]) -> Any:
            own, traced_cache = ModelCopy(model, given), TracedCache(cache, given)
            arguments = {name: given.get(("keyword", name), x) for name, x in keywords.items()}
            arguments |= {cache_name: traced_cache.cache, "attention_mask": given["mask"]}
            with TracedAttention(traced_cache):
                logits = own.model(**arguments).logits
            traced_cache.write_back()
            if name := own.changed_attribute():
                raise UnsupportedError(f"each step changes {name}, which is outside its cache")
            return logits

        with sizes_of_one_vary():
            symbols = Symbols(sizes_of(inputs))
            self.traced = trace(logits_of, everything, symbols, model.device)
        read = self._read(everything)
        self.written = [held[key] for key in self._written(everything) if key in held]
        for name in keywords:
            if ("keyword", name) in read and UNKNOWN in inputs["keyword", name].axes:
                raise UnsupportedError(f"each step takes {name}")
        self._sizes: dict[str, int] = {}
        evaluate = functools.partial(symbols.evaluate, self._sizes)
        with sizes_of_one_vary():
            compute_sizes_first(self.traced.graph, evaluate)
            fusion.fuse(self.traced, weights, joined)
            segments.compile_segments(self.traced)
            self.accepts = symbols.condition()
        self._keys = [*everything]
        self._held = {key: tensor.detach() for key, tensor in held.items() if key in read}
        self._attributes = [key for key in attributes if key in read]

    def _read(self, inputs: Inputs) -> set[Hashable]:
        nodes = self.traced.graph.find_nodes(op="placeholder")
        return {key for key, node in zip(inputs, nodes, strict=True) if node.users}

    def _written(self, inputs: Inputs) -> list[Hashable]:
        def is_written(node: Node) -> bool:
            users = (user for user in node.users if user.args[:1] == (node,))
            return any(is_write(user) or (is_view(user) and is_written(user)) for user in users)

        nodes = self.traced.graph.find_nodes(op="placeholder")
        return [key for key, node in zip(inputs, nodes, strict=True) if is_written(node)]

    def refresh(self, model: Any) -> bool:
        """Copies the attribute tensors that the step reads, and returns whether they still fit."""
        current = attribute_tensors_of(model) if self._attributes else {}
        for key in self._attributes:
            own, new = self._held[key], current[key]
            if (own.shape, own.dtype) != (new.shape, new.dtype):
                return False
            own.copy_(new)
        return True

    def bound_to(self, inputs: Inputs) -> Callable[[], torch.Tensor]:
        given = self._held | {key: x.tensor for key, x in inputs.items() if UNKNOWN not in x.axes}
        tensors, sizes = [given.get(key) for key in self._keys], sizes_of(inputs)

        def run() -> Any:
            self._sizes.update(sizes)
            return self.traced(*tensors)

        return run
