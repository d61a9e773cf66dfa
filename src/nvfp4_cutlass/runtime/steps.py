"""Records what a call will do, in terms of placeholders. Nothing runs here."""

import contextlib
import ctypes
import functools
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch

from ..errors import PerformanceWarning
from .device import gpu_of
from .kernel import Kernel, Queue, Struct
from .memory import contiguous_strides
from .placeholders import address_of, has_aligned_rows, locate, map_leaves, placeholder, tensors_in
from .plan import InTorch, Launch, Plan, Result, Step, launch_error

Operands = TypeVar("Operands")


class Steps:
    """Collects the steps of one call. `inputs` has a placeholder for each of its tensors."""

    def __init__(self, device: torch.device, tensors: Sequence[torch.Tensor | None]) -> None:
        self.device = device
        self.inputs = tuple(
            None if t is None else placeholder(slot, t.shape, t.stride(), t.dtype, t.data_ptr())
            for slot, t in enumerate(tensors)
        )
        self._fresh: list[Result | int] = []
        self._steps: list[Step] = []

    def plan(self, *returned: torch.Tensor) -> Plan:
        """Returns the finished plan, which will return these whole inputs or results."""
        starts = [locate(address_of(view))[1] for view in self.inputs]
        buffers = [locate(address_of(view))[0] for view in returned]
        return Plan(self.device, starts, self._fresh, self._steps, buffers)

    def result(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """Returns the placeholder of a tensor that each call allocates and may return."""
        return self._buffer(Result(tuple(shape), dtype), shape, dtype)

    def scratch(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """Returns a contiguous, uninitialized buffer that lives from its first step to its last."""
        return self._buffer(math.prod(shape) * dtype.itemsize, shape, dtype)

    def _buffer(self, what: Result | int, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        buffer = len(self.inputs) + len(self._fresh)
        self._fresh.append(what)
        return placeholder(buffer, shape, contiguous_strides(shape), dtype)

    def launch(self, kernel: Kernel, args: Struct) -> None:
        self._steps.append(
            Launch(kernel.name, kernel.load(self.device), self._queued(kernel, args))
        )

    def ask(self, kernel: Kernel, args: Struct, field: str) -> int:
        """Returns what the host code writes through the pointer `field`, without a launch."""
        answer, question = ctypes.c_int64(), self._queued(kernel, args)
        setattr(question, field, ctypes.addressof(answer))
        if failure := kernel.load(self.device)(bytes(question)):
            raise launch_error(kernel.name, failure)
        return answer.value

    def _queued(self, kernel: Kernel, args: Struct) -> Struct:
        gpu = gpu_of(self.device)
        assert gpu is not None and type(args) is kernel.args
        queued = kernel.args.from_buffer_copy(args)
        queued.queue = Queue(device=self.device.index or 0, sm_count=gpu.sm_count)
        return queued

    def in_torch(self, function: Callable[..., object], *args: object) -> None:
        """Adds a step in Python. Placeholders may lie within tuples and dataclasses."""
        self._steps.append(InTorch(function, args))

    def warn(self, message: str) -> None:
        self.in_torch(functools.partial(warnings.warn, message, PerformanceWarning, stacklevel=2))

    def copied(self, view: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
        """Adds a step that copies `view`, and returns the contiguous copy."""
        copy = self.scratch(view.shape, dtype or view.dtype)
        self.in_torch(torch.Tensor.copy_, copy, view)
        return copy

    def contiguous(self, view: torch.Tensor) -> torch.Tensor:
        return view if view.is_contiguous() else self.copied(view)

    def aligned_output(self, out: torch.Tensor) -> contextlib.AbstractContextManager[torch.Tensor]:
        """Gives `out`, or a stand-in for it if it cannot be written 16 bytes at a time."""
        if has_aligned_rows(out, 16):
            return contextlib.nullcontext(out)
        self.warn(
            "out is filled through a copy, because its rows are not contiguous and aligned to 16 "
            "bytes"
        )
        return self.writing_through_a_copy(out)

    def reshaped(self, view: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
        """Returns a view of this shape if the strides allow, or else a copy."""
        fitting = view_as(view, shape)
        return self.copied(view).view(shape) if fitting is None else fitting

    @contextlib.contextmanager
    def writing_through_a_copy(self, out: torch.Tensor) -> Iterator[torch.Tensor]:
        """Gives a contiguous stand-in, which is copied to `out` at the end."""
        stand_in = self.scratch(out.shape, out.dtype)
        yield stand_in
        self.in_torch(torch.Tensor.copy_, out, stand_in)


def plan_for(
    like: Operands, device: torch.device, add_steps: Callable[[Steps, Operands], None]
) -> Callable[[Operands, float | None], object]:
    """Plans for `like`, a dataclass with an `out`. The result runs on any of the same geometry."""
    steps = Steps(device, tensors_in(like))
    views = iter(steps.inputs)
    planned: Any = map_leaves(lambda leaf: next(views) if torch.is_tensor(leaf) else leaf, like)
    add_steps(steps, planned)
    plan = steps.plan(planned.out)
    return lambda real, number: plan.run_on(tensors_in(real), number)


def view_as(view: torch.Tensor, shape: Sequence[int]) -> torch.Tensor | None:
    try:
        return view.view(shape)
    except RuntimeError:
        return None
