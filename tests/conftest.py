import dataclasses

import pytest
import torch

import nvfp4_cutlass as nv
from nvfp4_cutlass import dispatch, planning
from nvfp4_cutlass.gpu import default_device, gpu_of, named_gpu
from nvfp4_cutlass.jit import toolchain
from nvfp4_cutlass.kernels import BACKENDS
from nvfp4_cutlass.kernels.call import GPU_ACTIVATIONS, Problem
from nvfp4_cutlass.tuning import first_use, selection

PORTABLE_BACKENDS = ("gemv", "small_batch")


def pytest_addoption(parser):
    parser.addoption(
        "--all-kernels",
        action="store_true",
        help="compile and inspect every kernel, instead of one of each family",
    )
    parser.addoption(
        "--require-arch",
        metavar="sm_XY",
        help="fail unless the GPU is of this architecture, and fail any GPU test that skips",
    )


def _is_for(item, gpu):
    """Whether a test's backend, configuration and activations can meet on `gpu`."""
    parameters = getattr(item, "callspec", None) and item.callspec.params
    for name in ("route", "gpu_route", "config_route"):
        if parameters and name in parameters and parameters[name][1] != "auto":
            _, backend, config = parameters[name]
            kinds = [parameters["activations"]] if "activations" in parameters else ["nvfp4"]
            return any(_takes(backend, config, Problem(1, 128, 2048, 1, k), gpu) for k in kinds)
    return True


def _takes(backend, config, problem, gpu):
    fitting = selection.candidates(problem, gpu, [backend])
    return any(config in (None, candidate.name) for _, candidate in fitting)


def pytest_collection_modifyitems(config, items):
    # What is meant for another architecture is left out, so that any skip on a GPU means something.
    gpu = gpu_of(default_device()) or named_gpu("sm_90")
    kept = [item for item in items if _is_for(item, gpu)]
    config.hook.pytest_deselected(items=list(set(items) - set(kept)))
    items[:] = kept


def pytest_sessionstart(session):
    if arch := session.config.getoption("require_arch"):
        gpu = gpu_of(default_device())
        if gpu is None or gpu.arch != named_gpu(arch).arch:
            raise pytest.UsageError(f"--require-arch {arch}, but the GPU is {gpu}")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    required = item.config.getoption("require_arch") and item.get_closest_marker("gpu")
    if report.skipped and required and not item.get_closest_marker("skipif"):
        report.outcome, report.longrepr = (
            "failed",
            f"skipped under --require-arch: {report.longrepr}",
        )
    return report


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


@pytest.fixture(scope="session")
def gpu_without_a_target(warm):
    stand_in = dataclasses.replace(gpu_of(default_device()), arch=87)
    assert stand_in.target == "compute_80"
    problems = planning.samples_for(GPU_ACTIVATIONS, [torch.bfloat16])
    planning.prebuild(planning.specs_for(stand_in, problems, PORTABLE_BACKENDS))
    return stand_in


@pytest.fixture
def ptx(cuda, gpu_without_a_target, monkeypatch):
    """The GPU, running the sm_80 build of every kernel through PTX."""
    monkeypatch.setattr("nvfp4_cutlass.gpu._gpu_at", lambda index: gpu_without_a_target)
    monkeypatch.setattr(first_use, "TESTED_ARCHS", {gpu_without_a_target.arch})
    monkeypatch.setattr(dispatch, "_plans", {})
    return cuda


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.getfixturevalue("cuda") if request.param == "cuda" else torch.device("cpu")


class Route:
    """One way to compute a product: a device, a backend and perhaps a configuration."""

    def __init__(self, device, backend, config=None):
        self.device, self.backend, self.config = device, backend, config
        self.keywords = {"backend": backend, "config": config}

    def takes(self, activations, m=1, n=128, k=2048):
        if self.backend == "auto":
            return True
        problem = Problem(m, n, k, 1, activations)
        return _takes(self.backend, self.config, problem, gpu_of(self.device))

    def gemm(self, a, b, **keywords):
        return nv.gemm(a, b, **self.keywords, **keywords)

    def gemv(self, matrix, vector, **keywords):
        return nv.gemv(matrix, vector, **self.keywords, **keywords)


def _routes(gpu_choices):
    yield pytest.param(("cpu", "auto", None), id="cpu")
    for backend, config in gpu_choices:
        name = f"{backend}-{config}" if config else backend
        yield pytest.param(("cuda", backend, config), id=name, marks=pytest.mark.gpu)
        if backend in PORTABLE_BACKENDS:
            yield pytest.param(("ptx", backend, config), id=f"{name}-ptx", marks=pytest.mark.gpu)


def _route(request):
    kind, backend, config = request.param
    device = torch.device("cpu") if kind == "cpu" else request.getfixturevalue(kind)
    return Route(device, backend, config)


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
