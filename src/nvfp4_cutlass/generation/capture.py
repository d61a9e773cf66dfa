"""Captures CUDA graphs. This is all of `optimize` that needs a GPU."""

import contextlib
import functools
import gc
from collections.abc import Callable, Iterator

import torch

Run = Callable[[], torch.Tensor]


class _Graph(torch.cuda.CUDAGraph):
    """Tells our graphs from the user's."""


def _sees_another_graph() -> bool:
    kinds = {*map(type, gc.get_objects())} - {_Graph}
    return any(issubclass(kind, torch.cuda.CUDAGraph) for kind in kinds)


def user_has_a_graph() -> bool:
    """Returns whether a CUDA graph that is not ours exists, which may hold a weight's address."""
    if not _sees_another_graph():
        return False
    gc.collect()  # It may be dead, and kept only by a cycle of references.
    return _sees_another_graph()


def may_have_a_hidden_graph(weight: torch.Tensor) -> bool:
    """Returns whether gc.freeze() has hidden the weight, and so any graph of it from that time."""
    return id(weight) not in map(id, gc.get_objects())


def memory_of(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).total_memory


@contextlib.contextmanager
def _spare_generator(device: torch.device) -> Iterator[None]:
    """Hides the default generator, which some releases of torch lock for as long as a capture."""
    default, spare = torch.cuda.default_generators[device.index], torch.Generator(device)
    spare.seed()
    own = default.graphsafe_get_state()
    default.graphsafe_set_state(spare)
    try:
        yield
    finally:
        default.graphsafe_set_state(own)


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Keeps dead graphs for now, because destroying one would spoil a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Capturer:
    """Captures on one stream, because cuBLAS keeps a workspace for each stream that it meets."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    @functools.cached_property
    def _stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self._device)

    def warm_up(self, run: Run) -> None:
        """Runs a step once, to compile and tune what a capture cannot."""
        with torch.cuda.device(self._device):
            self._stream.wait_stream(torch.cuda.current_stream())
            try:
                with torch.cuda.stream(self._stream):
                    run()
            finally:
                self._stream.synchronize()

    def capture(self, run: Run) -> Run:
        with torch.cuda.device(self._device):
            graph = _Graph()
            torch.cuda.empty_cache()  # A capture cannot free memory to make room for its own.
            with torch.cuda.stream(self._stream), _without_garbage_collection():
                with _spare_generator(self._device):
                    # The capture is local to this thread, because others may be using the GPU.
                    graph.capture_begin(capture_error_mode="thread_local")
                try:
                    result = run()
                finally:
                    graph.capture_end()
            self._stream.synchronize()

        def replay() -> torch.Tensor:
            graph.replay()
            return result

        return replay
