"""A backend that goes wrong on request."""

from nvfp4_cutlass.dispatch import selection
from nvfp4_cutlass.kernels import BACKENDS
from nvfp4_cutlass.kernels.base.backend import Backend, Rank
from nvfp4_cutlass.kernels.base.call import GPU_ACTIVATIONS
from nvfp4_cutlass.kernels.base.config import Tiled
from nvfp4_cutlass.kernels.fallback import reference


class Faulty(Backend):
    """Right, except that `damage` is done to its result."""

    activations, features = GPU_ACTIVATIONS, ("bias", "alpha")

    def __init__(self, name, damage):
        super().__init__(name, [Tiled(f"{name}_16x8", rows=16, tokens=8)])
        self.damage, self.runs = damage, 0

    def rank(self, problem, gpu):
        return Rank.FIRST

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
