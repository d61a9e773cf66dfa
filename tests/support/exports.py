"""Float models for the quantize command, and ways to look at what a save wrote."""

import json
import re

import pytest
import transformers
from safetensors.torch import load_file, save_file

from nvfp4_cutlass.cli import main
from tests.support.producers import SIZES

LATENT = dict(
    n_routed_experts=4, num_experts_per_tok=2, moe_intermediate_size=32, q_lora_rank=32,
    kv_lora_rank=32, qk_rope_head_dim=16, qk_nope_head_dim=16, v_head_dim=16,
    num_key_value_heads=4, n_group=1, topk_group=1, first_k_dense_replace=0,
)  # fmt: skip
_TOWER = dict(hidden_size=32, intermediate_size=48, num_hidden_layers=1, num_attention_heads=2)
_EXPERTS = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=48, norm_topk_prob=True)
_MROPE = dict(rope_type="default", rope_theta=1e4, mrope_section=[2, 1, 1], mrope_interleaved=True)
_QWEN_TOWER = dict(
    depth=1, hidden_size=32, intermediate_size=48, num_heads=2, out_hidden_size=64,
    num_position_embeddings=16,
)  # fmt: skip
# These are the settings of small multimodal models, by class.
MULTIMODAL = {
    "LlavaForConditionalGeneration": dict(
        text_config=dict(SIZES, model_type="llama"),
        vision_config=dict(_TOWER, model_type="clip_vision_model", image_size=16, patch_size=8),
        vision_feature_layer=-1,
    ),
    "InternVLForConditionalGeneration": dict(
        text_config=dict(SIZES, model_type="qwen2"),
        vision_config=dict(_TOWER, image_size=[16, 16], patch_size=[8, 8]),
    ),
    "Llama4ForConditionalGeneration": dict(
        text_config=dict(SIZES, num_local_experts=4, intermediate_size_mlp=32),
        vision_config=dict(
            _TOWER, intermediate_size=128, image_size=16, patch_size=8, vision_output_dim=32,
            projector_input_dim=32, projector_output_dim=32,
        ),
    ),
    "Qwen3VLMoeForConditionalGeneration": dict(
        text_config=dict(SIZES | _EXPERTS, rope_parameters=dict(_MROPE, mrope_section=[4, 2, 2])),
        vision_config=dict(_QWEN_TOWER, deepstack_visual_indexes=[0]),
    ),
    "Qwen3_5MoeForConditionalGeneration": dict(
        text_config=dict(
            SIZES | _EXPERTS, shared_expert_intermediate_size=32, head_dim=32, num_hidden_layers=2,
            layer_types=["linear_attention", "full_attention"], linear_key_head_dim=16,
            linear_value_head_dim=16, linear_num_key_heads=2, linear_num_value_heads=4,
            rope_parameters=dict(_MROPE, partial_rotary_factor=0.25), mtp_num_hidden_layers=1,
        ),
        vision_config=_QWEN_TOWER,
    ),
    "Qwen2AudioForConditionalGeneration": dict(
        text_config=dict(SIZES, model_type="qwen2"),
        audio_config=dict(
            d_model=32, encoder_layers=1, encoder_attention_heads=2, encoder_ffn_dim=32,
            max_source_positions=16,
        ),
    ),
}  # fmt: skip


def built(class_name, **settings):
    if not hasattr(transformers, class_name):
        pytest.skip("needs a newer transformers")
    model_class = getattr(transformers, class_name)
    given = json.loads(
        json.dumps(settings or MULTIMODAL[class_name])
    )  # Configs change their dicts.
    return model_class(model_class.config_class(**given)).eval().requires_grad_(False)


def quantize(source, out, *flags):
    """Runs the command, and returns its exit status."""
    words = ("quantize", source, out, "--device", "cpu", "--method", "max", *flags)
    return main(list(map(str, words)))


def tensors_of(folder):
    files = folder.glob("*.safetensors")
    return {key: value.clone() for file in files for key, value in load_file(file).items()}


def add_tensors(folder, tensors):
    save_file(tensors_of(folder) | tensors, folder / "model.safetensors", {"format": "pt"})


def settings_of(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def is_listed(name, patterns):
    """Applies compressed-tensors' rule for `ignore` and `targets`."""
    return any(re.match(p[3:], name) if p.startswith("re:") else p == name for p in patterns)


def contents(folder):
    return {str(p.relative_to(folder)): p.is_dir() or p.read_bytes() for p in folder.rglob("*")}


def byte_tokenizer(**settings):
    """Returns a tokenizer with a token for each byte, which starts each text with <s>."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

    alphabet = ["<s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    inner = Tokenizer(models.BPE({token: i for i, token in enumerate(alphabet)}, []))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    inner.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="<s>", **settings)
