"""FP8 layers, MXFP4 and quantized embeddings, beside NVFP4."""

import pytest
import torch

import nvfp4_cutlass as nv
from tests.support.producers import TOKENS, Made, logits_of

FP8_KINDS = ["fp8", "fp8-rows", "fp8-blocks", "fp8-blocks-modelopt"]


def made(model_type="llama", **settings):
    pytest.importorskip("transformers")
    return Made(model_type, **settings).quantize("up_proj")


@pytest.mark.parametrize("kind", [*FP8_KINDS, "mxfp4"])
def test_other_formats_stay_small(device, tmp_path, kind):
    source = made(attention_bias=True).quantize(r"\.\w_proj|gate_proj|down_proj|lm_head", kind)
    model = source.loaded(tmp_path / "first", device)
    for layer in (model.lm_head, model.model.layers[0].mlp.down_proj):
        assert layer.weight.nbytes < 1.1 * layer.in_features * layer.out_features
        assert not list(layer.parameters())
    assert model.num_parameters() == source.model.num_parameters()
    model.save_pretrained(tmp_path / "again")
    again = nv.from_pretrained(tmp_path / "again", device=device)
    torch.testing.assert_close(again.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("part", "value", "cause"),
    [
        ("weight_scale", None, "weight_scale is missing"),
        ("weight_scale", torch.ones(3, 1), "do not divide a weight"),
        ("weight_scale", torch.ones(2), "neither one nor one for each of its 64 rows"),
        ("weight_scale", torch.tensor(0.0), "scales are zero"),
        ("weight_scale", torch.tensor(torch.inf), "must be finite"),
        ("weight", torch.full((64, 64), torch.nan).to(torch.float8_e4m3fn), "holds NaN"),
        ("weight", torch.ones(64, 64).to(torch.float8_e5m2), "F8_E5M2"),
    ],
)
def test_a_bad_fp8_layer(tmp_path, part, value, cause):
    source = made().quantize("lm_head", "fp8")
    source.tensors[f"lm_head.{part}"] = value
    if value is None:
        del source.tensors[f"lm_head.{part}"]
    with pytest.raises(ValueError, match=f"layer 'lm_head': .*{cause}"):
        source.loaded(tmp_path)


@pytest.mark.parametrize("kind", ["modelopt", "mxfp4", "fp8-rows", "fp8-blocks"])
@pytest.mark.parametrize(("model_type", "is_tied"), [("llama", False), ("gemma", True)])
def test_a_quantized_embedding(device, tmp_path, kind, model_type, is_tied):
    source = made(model_type, tie_word_embeddings=is_tied).quantize("embed_tokens", kind)
    model = source.loaded(tmp_path / "first", device)
    table = model.get_input_embeddings().weight
    assert table.nbytes < 1.1 * 64 * 64
    assert (model.lm_head.weight.data.data_ptr() == table.data.data_ptr()) == is_tied
    for keywords in ({}, {"exclude_embeddings": True}):
        assert model.num_parameters(**keywords) == source.model.num_parameters(**keywords)
    model.tie_weights()
    model.save_pretrained(tmp_path / "again")
    again = nv.from_pretrained(tmp_path / "again", device=device)
    assert torch.equal(logits_of(again), logits_of(model))


@pytest.mark.parametrize("model_type", ["mamba", "falcon_mamba"])
def test_a_layer_that_its_owner_never_calls(tmp_path, model_type):
    source = made(model_type, time_step_rank=16).quantize("(in|x|out)_proj")
    source.loaded(tmp_path)
    with pytest.raises(ValueError, match=r"dt_proj': .*MambaMixer needs its weight as floats"):
        source.quantize("dt_proj").loaded(tmp_path)


def test_falcons_subclass_of_linear(tmp_path):
    source = Made("falcon", head_dim=None).quantize("query_key_value|dense.*")
    assert isinstance(source.loaded(tmp_path).transformer.h[0].mlp.dense_h_to_4h, nv.NVFP4Linear)


def test_lora_on_fp8_layers(tmp_path):
    peft = pytest.importorskip("peft")
    source = made().quantize(r"\.\w_proj", "fp8-rows")
    grads = []
    for base in (source.loaded(tmp_path), source.model):
        torch.manual_seed(1)
        model = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules="all-linear"))
        model(TOKENS, labels=TOKENS).loss.backward()
        grads.append([p.grad for p in model.parameters() if p.requires_grad])
    assert len(grads[0]) == 14
    torch.testing.assert_close(*grads, rtol=1e-3, atol=1e-5)
