"""What we write, read by vLLM's own model classes: multimodal ones and draft heads included.

Each class loads the float model and then our export. The engine does not run, because these models
need kernels that the CPU lacks.
"""

import contextlib
import json
import tempfile
from pathlib import Path

import cpu_worker  # noqa: F401 (It defines the operators that vLLM's layers look for.)
import pytest
import torch
import transformers
from engine import config_of
from safetensors.torch import save_file
from vllm import distributed
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models import registry

import nvfp4_cutlass as nv
from tests.support.exports import LATENT, MULTIMODAL, add_tensors, built, quantize, tensors_of
from tests.support.oracle import values_of
from tests.support.producers import SIZES, Made, relative_error

# Quantizing normally distributed weights by their largest values changes them by 9.5%.
ROUNDING = 0.12
DEEPSEEK = SIZES | LATENT | dict(topk_method="noaux_tc", scoring_func="sigmoid")


@pytest.fixture(autouse=True)
def without_subprocesses(monkeypatch):
    """vLLM would start a process to look at each class that it has not seen."""
    monkeypatch.setattr(registry, "_run_in_subprocess", lambda function: function())


@contextlib.contextmanager
def process_group(config, store):
    with set_current_vllm_config(config):
        distributed.init_distributed_environment(1, 0, f"file://{store}", 0, "gloo")
        distributed.initialize_model_parallel(1, 1)
        try:
            yield
        finally:
            distributed.cleanup_dist_env_and_memory()


def loaded(folder, is_draft=False):
    """Returns vLLM's parameters as its loader leaves them. A float that it missed is NaN."""
    is_quantized = "quantization_config" in json.loads((folder / "config.json").read_text())
    config = config_of(
        folder,
        dtype="float16",
        enforce_eager=True,
        kv_cache_dtype="float16",  # Scales in the checkpoint would select FP8, which the CPU lacks.
        quantization="nvfp4_cutlass" if is_quantized else None,
        speculative_config={"method": "mtp", "num_speculative_tokens": 1} if is_draft else None,
    )
    own = config.speculative_config.draft_model_config if is_draft else config.model_config
    with process_group(config, Path(tempfile.mkdtemp(dir=folder)) / "store"):
        model = initialize_model(config, model_config=own)
        for parameter in model.parameters():
            if parameter.is_floating_point():
                parameter.data.fill_(torch.nan)
        model.load_weights(iter(tensors_of(folder).items()))
    return {name: parameter.data for name, parameter in model.named_parameters()}


def decoded(parameters, name):
    """Decodes as vLLM's own kernels do, with one global scale for all that it fused."""
    divisors = parameters[f"{name}_global_scale"]
    codes, scales = parameters[f"{name}_packed"], parameters[f"{name}_scale"].view(torch.uint8)
    divisor = divisors.reshape(*codes.shape[:-2], 1, -1).amax(-1, keepdim=True)
    return values_of(codes, scales).float() / divisor


def count_quantized(source, export, is_draft=False):
    """Asserts that each of vLLM's parameters is the float model's, up to 4-bit rounding."""
    wanted, got, count = loaded(source, is_draft), loaded(export, is_draft), 0
    for name, value in wanted.items():
        if f"{name}_packed" in got:
            assert relative_error(decoded(got, name), value) < ROUNDING, name
            count += 1
        else:
            torch.testing.assert_close(got[name], value, rtol=0, atol=0, equal_nan=True, msg=name)
    assert sum(value.isfinite().all() for value in wanted.values()) > 0.8 * len(wanted)
    return count


def saved(model, folder):
    """Saves floats whose layers differ in size, so that a scale that is not shared would show."""
    for name, parameter in model.named_parameters():
        if name.endswith("proj.weight"):
            parameter *= 4 ** torch.rand(())
    model.save_pretrained(folder)
    return folder


def exported(source):
    assert quantize(source, source.with_name("out")) == 0
    return source.with_name("out")


@pytest.mark.parametrize("class_name", MULTIMODAL)
def test_multimodal_models(tmp_path, class_name):
    source = saved(built(class_name), tmp_path / "in")
    # vLLM reads these two only as they were released, and not as transformers saves them now.
    tensors = tensors_of(source)
    if class_name.startswith("Llava"):
        tensors = {k.replace("_tower.", "_tower.vision_model."): v for k, v in tensors.items()}
    if class_name.startswith("Qwen3VL"):
        tensors |= {k: v.mT.contiguous() for k, v in tensors.items() if ".experts." in k}
    save_file(tensors, source / "model.safetensors", {"format": "pt"})
    model = getattr(transformers, class_name).from_pretrained(source)
    nv.save_pretrained(nv.quantize_model(model, method="max"), tmp_path / "whole")
    assert (
        count_quantized(source, exported(source)) == count_quantized(source, tmp_path / "whole") > 3
    )


@pytest.mark.parametrize("family", ["qwen", "deepseek"])
def test_a_draft_head_through_the_command_a_load_and_a_save(tmp_path, family):
    if family == "qwen":
        model, layer = built("Qwen3_5MoeForConditionalGeneration"), "model.language_model.layers.1."
        head, norms = (
            "mtp.layers.0.",
            ["mtp.norm", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden"],
        )
        draft = {"mtp.fc.weight": torch.randn(64, 128)}
        draft[f"{head}mlp.experts.gate_up_proj"] = torch.randn(4, 96, 64)
        draft[f"{head}mlp.experts.down_proj"] = torch.randn(4, 64, 48)
    else:
        model = built("DeepseekV3ForCausalLM", **DEEPSEEK, num_nextn_predict_layers=1)
        layer, head = "model.layers.0.", "model.layers.1."
        norms = [head + name for name in ("enorm", "hnorm", "shared_head.norm")]
        draft = {f"{head}eh_proj.weight": torch.randn(64, 128)}
    source = saved(model, tmp_path / "in")
    for key, value in tensors_of(source).items():
        if key.startswith(layer) and (family == "deepseek" or ".experts." not in key):
            draft[key.replace(layer, head)] = value
    add_tensors(source, draft | {f"{name}.weight": torch.rand(64) for name in norms})
    first = exported(source)
    nv.save_pretrained(nv.from_pretrained(first, device="cpu"), tmp_path / "again")
    for export in (first, tmp_path / "again"):
        assert count_quantized(source, export, is_draft=True) == 0
    assert count_quantized(source, tmp_path / "again") >= 6


def test_a_mixed_export_with_a_quantized_head_and_the_cache_s_scales(tmp_path):
    sizes = dict(head_dim=32, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32)
    made = Made("qwen3_moe", **sizes).quantize(r"\.\w_proj", "fp8-rows")
    made.config["quantization_config"]["kv_cache_quant_algo"] = "FP8"
    for side, scale in (("k", 0.25), ("v", 0.5)):
        made.tensors[f"model.layers.0.self_attn.{side}_proj.{side}_scale"] = torch.tensor(scale)
    made.quantize("lm_head").model.save_pretrained(tmp_path / "floats")
    with pytest.warns(UserWarning, match="cache scales"):
        model = made.loaded(tmp_path / "first")
    nv.save_pretrained(nv.quantize_model(model), tmp_path / "out")
    wanted, got = loaded(tmp_path / "floats"), loaded(tmp_path / "out")
    packed = [name.removesuffix("_packed") for name in got if name.endswith("_packed")]
    assert len(packed) == 3
    assert all(relative_error(decoded(got, name), wanted[name]) < ROUNDING for name in packed)
    attention = "model.layers.0.self_attn"
    qkv = got[f"{attention}.qkv_proj.weight"].float() * got[f"{attention}.qkv_proj.weight_scale"]
    torch.testing.assert_close(qkv, wanted[f"{attention}.qkv_proj.weight"])
    assert [float(got[f"{attention}.attn.{side}_scale"]) for side in "kv"] == [0.25, 0.5]
