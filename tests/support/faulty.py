"""A backend that goes wrong on request, and ways to steer selection."""

from nvfp4_cutlass.dispatch import selection, tables
from nvfp4_cutlass.kernels import BACKENDS
from nvfp4_cutlass.kernels.base.backend import Backend
from nvfp4_cutlass.kernels.base.call import GPU_ACTIVATIONS
from nvfp4_cutlass.kernels.base.config import Tiled
from nvfp4_cutlass.kernels.fallback import reference


class Faulty(Backend):
    """Right, except that `damage` is done to its result."""

    activations, features = GPU_ACTIVATIONS, ("bias", "alpha")

    def __init__(self, name, damage):
        super().__init__(name, [Tiled(f"{name}_16x8", rows=16, tokens=8)])
        self.damage, self.runs = damage, 0

    def add_steps(self, steps, call, config):
        steps.in_torch(self.run, call)

    def run(self, call):
        self.runs += 1
        reference.compute(call)
        self.damage(call.out)


def install(monkeypatch, *backends):
    for backend in backends:
        monkeypatch.setitem(BACKENDS, backend.name, backend)
    preferred = [*backends, reference.REFERENCE]
    monkeypatch.setattr(selection, "preferred_backends", lambda problem, gpu: preferred)


def sort_with(monkeypatch, backend=None, config=None):
    """Makes expert layers sort their tokens, and run both products with this configuration."""
    monkeypatch.setattr(BACKENDS["expert_gemv"], "can_read", lambda call: False)
    if config:
        monkeypatch.setattr(tables, "lookup", lambda p, _: None if p.top_k else (backend, config))
