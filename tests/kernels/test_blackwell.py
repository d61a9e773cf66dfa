"""What is particular to Blackwell's backends: their choice, their scales, and whole problems."""

import collections
import copy

import pytest
import torch
from safetensors.torch import load_file

import nvfp4_cutlass as nv
from nvfp4_cutlass.dispatch import first_use
from nvfp4_cutlass.kernels import BACKENDS
from nvfp4_cutlass.kernels.base.call import Problem
from nvfp4_cutlass.runtime.device import gpu_of
from tests.support.expert_layer import Case
from tests.support.oracle import assert_product, random_operand
from tests.support.paths import MODELS
from tests.support.producers import logits_of, relative_error

pytestmark = pytest.mark.filterwarnings("ignore::nvfp4_cutlass.PerformanceWarning")


@pytest.mark.gpu
def test_a_large_product_is_within_the_bound(cuda, planned, layout):
    a, b = (random_operand("nvfp4", (rows, 16384), cuda, layout) for rows in (128, 7168))
    assert_product(nv.gemm(a.given, b.given), a.values, b.values)
    if gpu_of(cuda).has_cutlass_fp4:
        assert f"sm{gpu_of(cuda).arch // 10 * 10}" in planned


@pytest.mark.parametrize("activations", ["16bit", "nvfp4"])
@pytest.mark.parametrize("name", ["llama-ct-nvfp4", "qwen3moe-ct-nvfp4", "qwen3moe-modelopt-nvfp4"])
def test_each_layer_of_a_sample_model_agrees_with_pytorch(device, planned, name, activations):
    """Logits alone would show little in W4A4, where one tipped code moves all that follows it."""
    pytest.importorskip("transformers")
    expected = load_file(MODELS / f"{name}.expected.safetensors")
    model = nv.from_pretrained(MODELS / name, device=device, activations=activations)
    calls = []
    for layer in model.modules():
        if isinstance(layer, nv.NVFP4Linear | nv.NVFP4Experts):
            layer.register_forward_hook(lambda *call: calls.append(call))
    error = relative_error(logits_of(model, expected["input_ids"]), expected["logits"])
    # Four bits cost each layer's input about a tenth of its norm.
    assert 0.05 < error < 0.5 if activations == "nvfp4" else error < 0.02

    gpu = gpu_of(device)
    if gpu and gpu.has_cutlass_fp4 and activations == "nvfp4":
        family = f"sm{gpu.arch // 10 * 10}"
        assert family in planned and (f"{family}_grouped" in planned) == ("moe" in name)
    assert calls
    with pytest.MonkeyPatch.context() as patch, torch.no_grad():
        patch.setattr("nvfp4_cutlass.runtime.device._describe", lambda _: None)
        patch.setattr("nvfp4_cutlass.runtime.kernel.Kernel.is_usable", lambda *_: False)
        patch.setattr("nvfp4_cutlass.runtime.planner._plans", collections.OrderedDict())
        for layer, inputs, result in list(calls):
            in_pytorch = copy.deepcopy(layer).cpu()(*(each.cpu() for each in inputs))
            assert relative_error(result.cpu(), in_pytorch) < 2.0**-7


@pytest.mark.parametrize(
    ("arch", "rows", "config"),
    [
        ("sm_100", 8, "1sm_128x64_swapped_grouped"),
        ("sm_103", 128 * 100, "1sm_128x128_grouped"),
        ("sm_100", 128 * 1000, "2sm_256x256_grouped"),
        ("sm_120", 8, "mma_128x128x128_grouped"),
    ],
)
def test_explain_chooses_them_for_nvfp4_activations(arch, rows, config):
    choice = nv.explain(rows, 1536, 2048, groups=128, arch=arch)
    assert choice.config == config and config in BACKENDS[choice.backend].configs
    of_floats = nv.explain(rows, 1536, 2048, groups=128, arch=arch, activations="bf16")
    assert of_floats.backend == ("small_batch" if rows == 8 else "sm80")


@pytest.mark.parametrize("arch", [100, 120])
@pytest.mark.filterwarnings("error")
def test_a_layer_holds_the_scales_that_its_kernels_read(pretend, arch):
    case, other = (Case("cpu", activations="nvfp4") for _ in range(2))
    stored, gpu, inputs = other.layer().state_dict(), pretend(arch), case.inputs(5)
    layer = case.layer()
    gpu.launches.clear()
    case.check(*inputs, layer(*inputs))
    quantizing, product = "gate_and_quantize", f"sm{arch}_grouped"
    families = [name.partition("-")[0] for name in gpu.launches]
    assert families[:6] == [quantizing, "routing", product, quantizing, product, "combine"]

    layer.load_state_dict(stored)
    other.check(*inputs, copy.deepcopy(layer)(*inputs))
    assert layer.up.layout == "blocked"
    assert all(torch.equal(stored[name], each) for name, each in layer.state_dict().items())
    layer.activations = "16bit"
    assert torch.equal(layer.up.scales.view(torch.uint8), stored["up_scales"])


def test_linear_scales_cost_a_warning(pretend):
    case, _ = Case("cpu", activations="nvfp4"), pretend(100)
    with pytest.warns(nv.PerformanceWarning, match=r"to_layout\('blocked'\)"):
        case.check(*case.inputs(5))


def test_running_out_of_memory_for_blocked_scales_loses_nothing(pretend, monkeypatch):
    case = Case("cpu", 2, 128, 128, activations="nvfp4")
    layers = torch.nn.ModuleList([case.layer(), nv.NVFP4Linear(case.weights[0][0])])
    stored, _ = layers.state_dict(), pretend(100)
    for layer in layers:
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(nv.NVFP4Tensor, "to_layout", lambda *_: 1 / 0)
            layer.cpu()
    layers.cpu()
    assert layers[0].up.layout == layers[1].weight.layout == "blocked"
    assert all(torch.equal(stored[name], each) for name, each in layers.state_dict().items())


@pytest.mark.filterwarnings("error:every group's scales .* reads blocked")
@pytest.mark.parametrize("out_dtype", [torch.bfloat16, torch.float32], ids=str)
def test_the_first_use_check_passes_right_groups(pretend, fresh, monkeypatch, out_dtype):
    gpu, problem = pretend(100, sm_count=2), Problem(8, 128, 256, 1, "nvfp4", out_dtype)
    monkeypatch.setattr(first_use, "TESTED_ARCHS", set())
    names = ("sm100_grouped", "1sm_128x64_swapped_grouped")
    assert first_use.fault(*names, problem.in_groups(2), gpu.device) is None
    assert sum(name.startswith("sm100_grouped") for name in gpu.launches) == 3
