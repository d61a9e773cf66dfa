"""The --emulate option, under which the GPU tests run as a Blackwell architecture."""

import contextlib
import dataclasses
import functools

import pytest
import torch

from nvfp4_cutlass import jit
from nvfp4_cutlass.dispatch import first_use, known_answers
from nvfp4_cutlass.runtime import device
from tests.support.emulator import hopper
from tests.support.pretend_gpu import PretendGpu

# This is as many as the largest cluster needs. With few SMs, small problems take several waves.
_SMS_ON_THE_CPU = 8
# These backends are torch's and Triton's code, which the emulators never see.
_NOT_EMULATED = {"ptx", "reference", "scaled_mm", "triton"}


@functools.cache
def is_on_hopper():
    return torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)


def can_run(item):
    """Returns whether a test is one for the GPU that this machine's emulator can run."""
    given = item.callspec.params.values() if hasattr(item, "callspec") else ()
    words = [word for each in given for word in (each if type(each) is tuple else [each])]
    if any(isinstance(word, str) and word in _NOT_EMULATED for word in words):
        return False
    if is_on_hopper():
        return item.get_closest_marker("gpu") is not None
    # A test that has the mark itself, and not from a fixture, is large or needs CUDA's graphs.
    from_fixtures = item.callspec.marks if words else ()
    marks = list(item.iter_markers("gpu"))
    return bool(marks) and len(marks) == sum(mark.name == "gpu" for mark in from_fixtures)


@contextlib.contextmanager
def blackwell(arch, monkeypatch, verdicts):
    """Gives a device that passes for this architecture, with the first-use check on."""
    tested = first_use.TESTED_ARCHS - {arch}
    if is_on_hopper():
        where = torch.device("cuda", 0)
        gpu = dataclasses.replace(device.gpu_of(where), arch=arch, name=f"emulated sm_{arch}")
        monkeypatch.setattr(device, "_describe", lambda d: gpu if d.type == "cuda" else None)
        monkeypatch.setattr(jit, "load", hopper.load)
        monkeypatch.setattr(jit, "ensure_built", lambda specs: list(map(hopper.build, specs)))
    else:
        where = PretendGpu(monkeypatch, arch, _SMS_ON_THE_CPU).device
        # At its full length, the first-use check would take most of the CPU's time.
        monkeypatch.setattr(known_answers, "_K", 7 * 256 + 96)
    monkeypatch.setattr(first_use, "TESTED_ARCHS", tested)
    monkeypatch.setattr(first_use, "_folder", lambda: verdicts)
    try:
        yield where
    finally:
        hopper.fail_on_a_fault()
    # The product goes on to another kernel after a failed check, so the test may have passed.
    for key, failure in list(first_use._verdicts.items()):
        if failure:
            del first_use._verdicts[key]
            pytest.fail(failure)
