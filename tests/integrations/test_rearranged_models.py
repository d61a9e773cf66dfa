"""Models whose checkpoints hold other tensors than their modules do, such as parts to be joined."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file

import nvfp4_cutlass as nv
from nvfp4_cutlass.checkpoint.parsers import Parts
from nvfp4_cutlass.checkpoint.rows import join_rows, select_rows
from nvfp4_cutlass.formats.fp8 import FP8Tensor
from tests.support.producers import SIZES, Made, encode, logits_of, relative_error

transformers = pytest.importorskip("transformers")

MULTIMODAL = transformers.AutoModelForImageTextToText


class Published(Made):
    """A random model under the names and shapes that its checkpoints have.

    The float model that the checkpoint means is whatever transformers loads from decoded tensors.
    """

    def __init__(self, folder, model_type, auto=transformers.AutoModelForCausalLM, **settings):
        if model_type not in transformers.CONFIG_MAPPING:
            pytest.skip("needs a newer transformers")
        model = auto.from_config(transformers.AutoConfig.for_model(model_type, **settings)).float()
        self.model_class, self.config_class = type(model), type(model.config)
        for name, parameter in model.named_parameters():
            if name.endswith("bias"):
                parameter.data.normal_(std=0.1)
        model.save_pretrained(folder / "float")
        self.floats = {
            k: v.clone() for k, v in load_file(folder / "float/model.safetensors").items()
        }
        self.tensors = dict(self.floats)
        self.config = json.loads((folder / "float/config.json").read_text())

    def quantize(self, pattern, kind="modelopt"):
        assert any(re.search(rf"({pattern})\.weight$", key) for key in self.tensors), pattern
        return super().quantize(pattern, kind)

    @property
    def model(self):
        config = self.config_class.from_dict(self.config)
        vars(config).pop("quantization_config", None)
        model, report = self.model_class.from_pretrained(
            None, config=config, state_dict=self.floats, output_loading_info=True
        )
        assert not report["missing_keys"]
        return model


def deepseek_v4(folder):
    return Published(
        folder, "deepseek_v4",
        **SIZES | {"num_key_value_heads": 1, "head_dim": 32, "num_hidden_layers": 2},
        q_lora_rank=32, o_groups=2, o_lora_rank=128, moe_intermediate_size=32, n_routed_experts=4,
        num_experts_per_tok=2, sliding_window=8, partial_rotary_factor=0.25, swiglu_limit=1.5,
        index_topk=8, index_head_dim=16, index_n_heads=4, mlp_layer_types=["hash_moe", "moe"],
        layer_types=["heavily_compressed_attention", "compressed_sparse_attention"],
    )  # fmt: skip


def runs_in_bf16(source):
    """transformers 5.17 mixes types in its own DeepSeek-V4, and 5.27 still does so in fp16."""
    keywords = {"config": source.model.config, "state_dict": source.floats, "dtype": torch.bfloat16}
    try:
        logits_of(source.model_class.from_pretrained(None, **keywords))
    except RuntimeError:
        return False
    return True


def test_deepseek_v4_as_released(device, tmp_path):
    source = deepseek_v4(tmp_path).quantize(r"\.experts\.\d\.w\d", "deepseek-fp4")
    source.quantize(r"shared_experts\.w\d|\.w[qo]_[ab]|attn\.wkv", "deepseek-fp8")
    source.rename(r"^model\.", "").rename("^embed_tokens", "embed")
    source.tensors |= {f"mtp.0.{k[9:]}": v for k, v in source.tensors.items() if "s.1.ffn" in k}
    source.config |= {
        "expert_dtype": "fp4",
        "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    }
    if device.type == "cuda" and not runs_in_bf16(source):
        pytest.skip("needs a newer transformers")
    model = source.loaded(tmp_path / "first", device, torch.bfloat16)
    layer = model.model.layers[0]
    assert type(layer.mlp.experts) is nv.NVFP4Experts
    assert layer.mlp.experts.activation == nv.ClampedSwiGLU(alpha=1, limit=1.5, up_offset=0)
    assert layer.self_attn.o_a_proj.weight.nbytes == 256 * 64 + 2 * 4
    model.save_pretrained(tmp_path / "again")
    again = nv.from_pretrained(tmp_path / "again", device=device, dtype=model.dtype)
    assert torch.equal(logits_of(again), logits_of(model))
    source.assert_same(nv.dequantize_model(again))


@pytest.mark.parametrize("kind", ["modelopt", "fp8", "fp8-rows", "fp8-blocks", "deepseek-fp8"])
def test_a_block_diagonal_layer(device, kind):
    from nvfp4_cutlass.nn.block_diagonal import BlockDiagonalLinear

    parts, meant = encode(torch.randn(3 * 64, 128), kind)
    if kind == "modelopt":
        weight = nv.NVFP4Tensor(parts["weight"], parts["weight_scale"], parts["weight_scale_2"])
    else:
        scale = next(v for k, v in parts.items() if "scale" in k and "input" not in k).float()
        weight = FP8Tensor(parts["weight"].view(torch.uint8), torch.atleast_2d(scale))
    x = torch.randn(2, 5, 3, 128).half().requires_grad_()
    result = BlockDiagonalLinear(weight, 3).to(device)(x.to(device)).float().cpu()
    expected = torch.einsum("btgk,gnk->btgn", x.float(), meant.view(3, 64, 128))
    assert relative_error(result.detach(), expected.detach()) < 1e-3
    grads = [torch.autograd.grad(y.square().sum(), x)[0].float() for y in (result, expected)]
    assert relative_error(*grads) < 2e-3


def minimax_m3(folder):
    text = SIZES | {
        "head_dim": 32, "rotary_dim": 16, "intermediate_size": 32, "dense_intermediate_size": 96,
        "shared_intermediate_size": 32, "num_local_experts": 4, "num_experts_per_tok": 2,
        "num_hidden_layers": 2, "mlp_layer_types": ["dense", "sparse"],
    }  # fmt: skip
    vision = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1,
              "num_attention_heads": 2, "image_size": 28}  # fmt: skip
    return Published(
        folder, "minimax_m3_vl", MULTIMODAL, text_config=text, vision_config=vision,
        projector_hidden_size=64, merged_hidden_size=256,
    ).quantize(r"\.experts\.\d\.w\d")  # fmt: skip


DENSE = r"layers\.0\.\w+\."


@pytest.mark.parametrize(
    "kinds", [("mxfp8", "mxfp8"), ("modelopt", "compressed-tensors"), ("fp8", "fp8-blocks")]
)
def test_parts_that_transformers_joins(device, tmp_path, kinds):
    """The shared expert stays float, so transformers joins some parts and we join others."""
    source = minimax_m3(tmp_path)
    source.quantize(f"{DENSE}gate_proj", kinds[0]).quantize(f"{DENSE}up_proj", kinds[1])
    model = source.loaded(tmp_path / "first", device)
    assert model.model.language_model.layers[0].mlp.gate_up_proj.weight.nbytes < 1.2 * 192 * 64
    model.save_pretrained(tmp_path / "again")
    again = nv.from_pretrained(tmp_path / "again", device=device, dtype=model.dtype)
    assert torch.equal(logits_of(again), logits_of(model))


def test_joined_parts_are_saved_as_they_were_stored(tmp_path):
    source = minimax_m3(tmp_path).quantize(f"{DENSE}(gate|up)_proj")
    nv.save_pretrained(source.loaded(tmp_path / "first"), tmp_path / "export", for_servers=False)
    saved = load_file(tmp_path / "export/model.safetensors")
    assert {key.removesuffix("_packed") for key in saved} >= set(source.floats)
    source.assert_same(nv.from_pretrained(tmp_path / "export", device="cpu"))


@pytest.mark.parametrize(
    ("kind", "cause"), [("float", "another part of .* is not quantized"), ("fp8", "in format")]
)
def test_parts_that_one_layer_cannot_hold(tmp_path, kind, cause):
    source = minimax_m3(tmp_path).quantize(f"{DENSE}gate_proj").quantize(f"{DENSE}up_proj", kind)
    with pytest.raises(ValueError, match=f"gate_proj': .*{cause}"):
        source.loaded(tmp_path / "first")


@pytest.mark.parametrize("kind", ["modelopt", "fp8-blocks"])
def test_a_weight_that_transformers_splits(tmp_path, kind):
    sizes = SIZES | {"attention_bias": True, "num_experts": 2, "num_experts_per_tok": 1}
    source = Published(tmp_path, "sarvam_moe", **sizes)
    source.quantize("query_key_value", kind).quantize("down_proj")
    model = source.loaded(tmp_path / "first")
    assert type(model.config) is source.config_class  # It borrows the model of another config.
    assert model.model.layers[0].self_attn.k_proj.bias.any()
    assert model.model.layers[0].self_attn.k_proj.weight.nbytes < 1.1 * 32 * 64
    model.save_pretrained(tmp_path / "own")
    nv.save_pretrained(model, tmp_path / "export", for_servers=False)
    for folder in ("own", "export"):
        source.assert_same(nv.from_pretrained(tmp_path / folder, device="cpu"))


def test_a_split_weight_is_not_saved_for_servers(tmp_path):
    source = Published(tmp_path, "sarvam_moe", **SIZES, num_experts=2, num_experts_per_tok=1)
    model = source.quantize("query_key_value", "compressed-tensors").loaded(tmp_path / "first")
    with pytest.raises(ValueError, match=r"q_proj.*a weight that transformers splits"):
        nv.save_pretrained(model, tmp_path / "export")


def test_rows_that_transformers_permutes(tmp_path):
    from transformers.core_model_loading import Chunk, Interleave, PermuteForRope, WeightConverter

    from nvfp4_cutlass.integrations.transformers.names import Names

    model, attention = Made("llama", num_key_value_heads=4).model, "model.layers.0.self_attn"
    steps = [Interleave(0), Chunk(0), PermuteForRope(permute_layer_names=["k_proj"])]
    names = Names(model, [WeightConverter("qk.weight", ["q_proj.weight", "k_proj.weight"], steps)])
    q, k = (
        names.row_order(f"{attention}.{side}_proj.weight", {f"{attention}.qk.weight": 128})[1]
        for side in "qk"
    )
    assert q.tolist() == list(range(0, 128, 2))
    assert k.tolist()[:16] == [*range(1, 32, 4), *range(3, 32, 4)]


def test_joining_and_selecting_rows_changes_no_value():
    for seed in range(40):
        torch.manual_seed(seed)
        pieces = []
        for rows in (torch.tensor([1, 48, 128, 256])[torch.randint(4, (3,))]).tolist():
            height, width = (2 ** torch.randint(9, (2,))).tolist()
            codes = torch.randint(0x7F, (rows, 160), dtype=torch.uint8)
            fp8 = FP8Tensor(codes, torch.rand(-(-rows // height), -(-160 // width)))
            pieces.append(Parts(fp8 if seed % 2 else nv.quantize(torch.randn(rows, 160))))
        joined = join_rows(pieces)
        values = torch.cat([piece.weight.dequantize() for piece in pieces])
        assert torch.equal(joined.weight.dequantize(), values)
        rows = torch.randperm(len(values))[:50]
        assert torch.equal(select_rows(joined, rows).weight.dequantize(), values[rows])


def test_joined_layers_keep_the_fewest_scales_and_the_largest_input_scale():
    blocks = FP8Tensor(torch.zeros(256, 128, dtype=torch.uint8), torch.rand(2, 1))
    assert join_rows([Parts(blocks)] * 2).weight.block == (128, 128)
    weight = nv.quantize(torch.randn(8, 16))
    joined = join_rows([Parts(weight, torch.tensor([scale])) for scale in (1.0, 3.0, 2.0)])
    assert (joined.weight.global_scale.numel(), joined.input_scale.tolist()) == (1, [3.0])
    with pytest.raises(ValueError, match="differ in pre_quant_scale"):
        join_rows([Parts(weight, pre_quant_scale=torch.rand(16)) for _ in range(2)])


def test_square_float_experts_in_the_old_order_are_not_misread(tmp_path):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
    text = SIZES | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    text["rope_parameters"] = rope
    source = Published(
        tmp_path, "qwen3_vl_moe", MULTIMODAL, text_config=text,
        vision_config={"depth": 1, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2,
                       "out_hidden_size": 64, "deepstack_visual_indexes": []},
    ).quantize("q_proj")  # fmt: skip
    key = next(key for key in source.tensors if re.search(r"experts\.down_proj", key))
    source.tensors[key] = source.floats[key] = torch.randn(4, 64, 32) / 8
    source.loaded(tmp_path / "new")
    source.tensors[key] = source.tensors[key].mT
    with pytest.raises(ValueError, match=r"square float experts .*experts\.gate_up_proj"):
        source.loaded(tmp_path / "old")
