"""A model's call for one new token, with its inputs and its cache at fixed addresses."""

from collections.abc import Callable
from typing import Any

import torch

from . import fusion, segments
from .cache import FixedCache, for_tracing
from .joints import Joints
from .trace import Tensors, loose_tensors_of, trace, weights_of


def _captured(run: Callable[[], torch.Tensor], device: torch.device) -> Callable[[], torch.Tensor]:
    with torch.cuda.device(device):
        run()  # compiles and tunes
        graph = torch.cuda.CUDAGraph()
        # Other threads may be using the GPU.
        with torch.cuda.graph(graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"):
            result = run()

    def replay() -> torch.Tensor:
        graph.replay()
        return result

    return replay


class Step:
    """`inputs` are the model's keywords, less the cache and the mask."""

    def __init__(
        self,
        model: Any,
        cache_name: str,
        cache: Any,
        inputs: dict[str, Any],
        room: int,
        joints: Joints,
    ) -> None:
        device = model.device
        self.room, self.cache = room, FixedCache(cache, room)
        self._inputs = {n: t.clone() for n, t in inputs.items() if isinstance(t, torch.Tensor)}
        self._loose = [tensor.clone() for tensor in loose_tensors_of(model)]
        self._length = torch.zeros((), dtype=torch.int64, device=device)
        self._mask = torch.ones(len(inputs["input_ids"]), room, dtype=torch.bool, device=device)

        def logits_of(twin: Any, tensors: Tensors) -> Any:
            length, mask, *rest = tensors
            own: dict[str, Any] = dict(zip(self._inputs, rest, strict=False))
            own[cache_name] = for_tracing(rest[len(own) :], length)
            return twin(**(inputs | own), attention_mask=mask).logits

        own = [self._length, self._mask, *self._inputs.values(), *self.cache.tensors]
        traced, weights = trace(model, logits_of, own), weights_of(model)
        fusion.fuse(traced, weights, joints)
        segments.compile_segments(traced)
        tensors = [tensor.detach() for tensor in (*weights, *self._loose, *own)]
        with torch.autocast(device.type, enabled=False):  # any casts are in the trace
            self.replay = _captured(lambda: traced(*tensors), device)
        self._kept = traced, tensors  # a CUDA graph holds only their addresses

    def begin(self, model: Any, cache: Any) -> None:
        self.cache.take_from(cache)
        self._mask.fill_(True)
        for own, current in zip(self._loose, loose_tensors_of(model), strict=True):
            own.copy_(current)

    def __call__(
        self, inputs: dict[str, Any], mask: torch.Tensor | None, length: int
    ) -> torch.Tensor:
        """The logits, after `length` earlier tokens."""
        for name, own in self._inputs.items():
            own.copy_(inputs[name])
        if mask is not None:
            self._mask[:, : length + 1] = mask
        self._length.fill_(length)
        return self.replay().clone()
