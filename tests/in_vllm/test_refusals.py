"""The plug-in acts only when it is asked for, and says why when it cannot."""

import pickle

import pytest
import torch
import vllm
from engine import config_of, edited, serving

OURS = {"quantization": "nvfp4_cutlass"}
NAMES = {
    "llama-ct-nvfp4": "compressed-tensors",
    "llama-modelopt-nvfp4": "modelopt_fp4",
    "llama-modelopt-mixed": "modelopt_mixed",
}


@pytest.mark.parametrize("sample", NAMES)
def test_only_the_option_selects_us(sample):
    ours = pickle.loads(pickle.dumps(config_of(sample, **OURS).quant_config))
    stock = config_of(sample)
    assert stock.model_config.quantization == NAMES[sample] == ours.get_name()
    assert type(stock.quant_config).__module__.startswith("vllm.")
    assert type(ours).__module__.startswith("nvfp4_cutlass.")
    assert ours.get_min_capability() == 80


def test_another_release_is_refused_only_with_the_option(monkeypatch):
    monkeypatch.setattr(vllm, "__version__", "0.99.1")
    assert config_of("llama-ct-nvfp4").model_config.quantization == "compressed-tensors"
    with pytest.raises(ValueError, match=r"needs vLLM 0\.\d+, but this is 0\.99\.1"):
        config_of("llama-ct-nvfp4", **OURS)


def test_checkpoints_without_nvfp4(tmp_path):
    with edited("llama-ct-nvfp4", tmp_path) as (_, config):
        del config["quantization_config"]
    for model in (tmp_path, "llama-ct-mxfp4a16"):
        with pytest.raises(ValueError, match="declares no NVFP4 layer"):
            config_of(model, **OURS)


def refused(folder, cause, **settings):
    with pytest.raises(ValueError, match=cause), serving(folder, **settings):
        pass


@pytest.mark.parametrize("part", ["weight", "weight_scale", "weight_scale_2"])
@pytest.mark.parametrize(
    ("layer", "subject"),
    [("self_attn.k_proj", "self_attn.qkv_proj"), ("mlp.experts.5.up_proj", "mlp.experts")],
)
def test_a_missing_tensor(tmp_path, layer, subject, part):
    with edited("qwen3moe-modelopt-nvfp4", tmp_path) as (tensors, _):
        del tensors[f"model.layers.1.{layer}.{part}"]
    cause = "codes is zero" if part == "weight" else f"a {part} is NaN or was not loaded"
    refused(tmp_path, f"cannot serve .*layers.1.{subject}: .*{cause}")


def test_an_input_scale_matters_only_for_nvfp4_activations(tmp_path):
    with edited("llama-modelopt-nvfp4", tmp_path) as (tensors, _):
        tensors["model.layers.0.mlp.down_proj.input_scale"] = torch.tensor(0.0)
    with serving(tmp_path):
        pass
    asked = {"nvfp4_cutlass": {"activations": "checkpoint"}}
    refused(tmp_path, "down_proj: input_scale.*16-bit activations need", additional_config=asked)


def test_an_unknown_setting():
    asked = {"nvfp4_cutlass": {"activations": "fp8"}}
    refused("llama-ct-nvfp4", "--additional-config must be.*fp8", additional_config=asked)


def test_batch_invariance(monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    # vLLM would replace torch's products for the rest of the process.
    starter = "vllm.model_executor.determinism.batch_invariant.init_batch_invariance"
    monkeypatch.setattr(starter, lambda: None)
    refused("llama-ct-nvfp4", "qkv_proj: .*unset VLLM_BATCH_INVARIANT")


@pytest.mark.parametrize(("kind", "subject"), [("linear", "qkv_proj"), ("moe", "experts")])
def test_vllms_own_choice_of_activations(kind, subject):
    cause = f"{subject}: .*not by --quantization-config"
    refused("qwen3moe-modelopt-nvfp4", cause, quantization_config={kind: {"activation": None}})
