import pytest
import torch

import nvfp4_cutlass as nv
from nvfp4_cutlass.gpu import gpu_of
from nvfp4_cutlass.jit import toolchain
from nvfp4_cutlass.kernels import BACKENDS
from nvfp4_cutlass.kernels.call import GPU_ACTIVATIONS, Problem


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")
    if item.get_closest_marker("nvcc"):
        try:
            toolchain.find_nvcc((12, 9))
        except nv.BuildError:
            pytest.skip("needs nvcc 12.9 or later")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def warm():
    """One parallel build is far quicker than a build in each test."""
    nv.warmup()


@pytest.fixture
def cuda(warm):
    return torch.device("cuda", 0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.getfixturevalue("cuda") if request.param == "cuda" else torch.device("cpu")


class Route:
    """One way to compute a product: a device, a backend and perhaps a configuration."""

    def __init__(self, device, backend, config=None):
        self.device, self.backend, self.config = device, backend, config
        self.keywords = {"backend": backend, "config": config}

    def takes(self, activations, m=1, n=128, k=256):
        if self.backend == "auto":
            return True
        problem = Problem(m, n, k, 1, activations)
        return BACKENDS[self.backend].refusal(problem, gpu_of(self.device)) is None

    def gemm(self, a, b, **keywords):
        return nv.gemm(a, b, **self.keywords, **keywords)

    def gemv(self, matrix, vector, **keywords):
        return nv.gemv(matrix, vector, **self.keywords, **keywords)


def _routes(gpu_choices):
    yield pytest.param(("cpu", "auto", None), id="cpu")
    for backend, config in gpu_choices:
        name = f"{backend}-{config}" if config else backend
        yield pytest.param(("cuda", backend, config), id=name, marks=pytest.mark.gpu)


def _route(request):
    kind, backend, config = request.param
    device = request.getfixturevalue("cuda") if kind == "cuda" else torch.device(kind)
    route = Route(device, backend, config)
    if not any(map(route.takes, GPU_ACTIVATIONS)):
        refusal = BACKENDS[backend].refusal(Problem(1, 128, 256, 1, "nvfp4"), gpu_of(device))
        pytest.skip(f"{backend} {refusal}")
    return route


@pytest.fixture(params=list(_routes((name, None) for name in ["auto", *BACKENDS])))
def route(request):
    """Every backend, with the configuration that it would choose."""
    return _route(request)


@pytest.fixture(params=list(_routes((name, None) for name in ["auto", *BACKENDS]))[1:])
def gpu_route(request):
    return _route(request)


@pytest.fixture(params=list(_routes((name, c) for name in BACKENDS for c in nv.configs(name))))
def config_route(request):
    """Every configuration of every backend."""
    return _route(request)


@pytest.fixture(params=GPU_ACTIVATIONS)
def activations(request):
    return request.param


@pytest.fixture(params=["linear", "blocked"])
def layout(request):
    return request.param
