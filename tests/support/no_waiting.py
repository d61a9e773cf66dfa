"""Fails a test whose code makes the host wait for the device."""

import contextlib

import pytest
import torch

from nvfp4_cutlass.runtime.plan import Plan

_READS = ("tolist", "item", "nonzero", "unique_consecutive", "__bool__", "__int__", "__index__")


@contextlib.contextmanager
def no_waiting(device):
    """On a GPU, torch detects any wait. Otherwise, Python may read values only inside a plan.

    A plan's steps on the CPU are stand-ins for kernels, which read their arguments on the device.
    """
    if device.type == "cuda":
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return
    running, run = [], Plan.run

    def run_plan(*args, **keywords):
        running.append(True)
        try:
            return run(*args, **keywords)
        finally:
            running.pop()

    def guarded(name, method):
        def read(*args, **keywords):
            assert running, f"Tensor.{name} would wait for the GPU"
            return method(*args, **keywords)

        return read

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Plan, "run", run_plan)
        for name in _READS:
            patch.setattr(torch.Tensor, name, guarded(name, getattr(torch.Tensor, name)))
        yield
