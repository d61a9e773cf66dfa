"""Captures a model's call for one new token, with its inputs and its cache at fixed addresses."""

from collections.abc import Callable
from typing import Any

import torch

from . import fusion, segments
from .cache import FixedCache, for_tracing
from .joined_weights import JoinedWeights
from .trace import Tensors, attribute_tensors_of, trace, weights_of


def _captured(run: Callable[[], torch.Tensor], device: torch.device) -> Callable[[], torch.Tensor]:
    with torch.cuda.device(device):
        run()  # The first run compiles and tunes, which cannot be captured.
        graph = torch.cuda.CUDAGraph()
        # The capture is local to this thread, because others may be using the GPU.
        with torch.cuda.graph(graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"):
            result = run()

    def replay() -> torch.Tensor:
        graph.replay()
        return result

    return replay


class DecodeGraph:
    """Decodes one token. `inputs` are the model's keywords, other than the cache and the mask."""

    def __init__(
        self,
        model: Any,
        cache_name: str,
        cache: Any,
        inputs: dict[str, Any],
        capacity: int,
        joined: JoinedWeights,
    ) -> None:
        device = model.device
        self.capacity, self.cache = capacity, FixedCache(cache, capacity)
        self._inputs = {n: t.clone() for n, t in inputs.items() if isinstance(t, torch.Tensor)}
        self._attributes = [tensor.clone() for tensor in attribute_tensors_of(model)]
        self._length = torch.zeros((), dtype=torch.int64, device=device)
        self._mask = torch.ones(len(inputs["input_ids"]), capacity, dtype=torch.bool, device=device)

        def logits_of(model_copy: Any, tensors: Tensors) -> Any:
            length, mask, *rest = tensors
            own: dict[str, Any] = dict(zip(self._inputs, rest, strict=False))
            own[cache_name] = for_tracing(rest[len(own) :], length)
            return model_copy(**(inputs | own), attention_mask=mask).logits

        own = [self._length, self._mask, *self._inputs.values(), *self.cache.tensors]
        traced, weights = trace(model, logits_of, own), weights_of(model)
        fusion.fuse(traced, weights, joined)
        segments.compile_segments(traced)
        tensors = [tensor.detach() for tensor in (*weights, *self._attributes, *own)]
        with torch.autocast(device.type, enabled=False):  # The trace holds any casts.
            self.replay = _captured(lambda: traced(*tensors), device)
        self._kept = traced, tensors  # A CUDA graph holds only their addresses.

    def begin(self, model: Any, cache: Any) -> None:
        self.cache.copy_from(cache)
        self._mask.fill_(True)
        for own, current in zip(self._attributes, attribute_tensors_of(model), strict=True):
            own.copy_(current)

    def __call__(
        self, inputs: dict[str, Any], mask: torch.Tensor | None, length: int
    ) -> torch.Tensor:
        """Returns the logits of the token that follows `length` earlier ones."""
        for name, own in self._inputs.items():
            own.copy_(inputs[name])
        if mask is not None:
            self._mask[:, : length + 1] = mask
        self._length.fill_(length)
        return self.replay().clone()
