"""warmup builds all that a model can use, and little else."""

import pytest
import torch

import nvfp4_cutlass as nv
from nvfp4_cutlass.kernels.base.call import Problem
from nvfp4_cutlass.nn import parallel
from nvfp4_cutlass.tuning import autotune, models
from tests.support.oracle import filled

pytestmark = pytest.mark.filterwarnings("ignore::nvfp4_cutlass.PerformanceWarning")


def test_warmup_checks_its_target():
    with pytest.raises(TypeError, match="target must be a model or None"):
        nv.warmup([(64, 64)])
    with pytest.raises(ValueError, match="must hold an NVFP4Linear"):
        nv.warmup(torch.nn.Linear(16, 16))


def test_a_model_needs_only_its_own_kinds_of_kernel():
    linears = [torch.nn.Linear(64, n, dtype=torch.float16) for n in (32, 32, 48)]
    model = nv.quantize_model(torch.nn.Sequential(*linears))
    model[2].activations = "nvfp4"
    assert models.problems_of(model) == [
        Problem(1, 32, 64, 1, "fp16", torch.float16),
        Problem(1, 48, 64, 1, "nvfp4", torch.float16),
    ]
    assert {p.activations for p in autotune._problems(model, [1], "16bit")} == {"fp16"}
    assert {p.activations for p in autotune._problems([(16, 16)], [1], "16bit")} == {"bf16"}


@pytest.mark.parametrize("arch", [80, 90, 100])
@pytest.mark.parametrize(
    ("mode", "dtype", "is_row_shard"),
    [
        ("16bit", torch.bfloat16, False),
        ("16bit", torch.float16, True),
        ("nvfp4", torch.bfloat16, True),
        ("nvfp4", torch.float32, False),
    ],
)
def test_nothing_is_built_after_warmup(pretend, monkeypatch, arch, mode, dtype, is_row_shard):
    gpu = pretend(arch)
    model = torch.nn.ModuleList(
        nv.NVFP4Linear(
            filled((200, k), "cpu"), torch.ones(200, dtype=dtype), activations=mode, input_scale=s
        )
        for k, s in ((2048, 1.0), (480, 1.0), (464, 1.0 if is_row_shard else None))
    )
    if is_row_shard:
        monkeypatch.setattr(parallel, "_summed", lambda tensor, mesh: tensor)
        for layer in model:
            layer.__class__, layer.mesh = parallel._RowShard, None
    gpu.computes = False
    gpu.built.clear()
    nv.warmup(model)
    warmed = set(gpu.built)
    gpu.launches.clear()
    for layer in model:
        for m in (1, 3, 24, 200, 700):
            x = torch.ones(m, layer.in_features, dtype=dtype, requires_grad=True)
            layer(x).sum().backward()
    assert len(set(gpu.launches)) >= 4 and gpu.built == warmed


@pytest.mark.filterwarnings("error::nvfp4_cutlass.PerformanceWarning")
@pytest.mark.parametrize("arch", [90, 120])
def test_warming_a_gpu_launches_every_backend_s_kernels_without_a_warning(pretend, arch):
    gpu = pretend(arch)
    gpu.computes = False
    nv.warmup()
    assert {name for name in gpu.built if "-" in name} <= set(gpu.launches)
    assert {"combine", "expert_gemv-fp16"} <= set(gpu.launches)
    assert ("sm90_fp8-fp16-64x8" in gpu.launches) == (arch == 90)
