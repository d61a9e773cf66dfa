"""FP8 layers, MXFP4 and quantized embeddings, beside NVFP4."""

import pytest
import torch
from producers import TOKENS, Made, encode, logits_of, relative_error

import nvfp4_cutlass as nv
from nvfp4_cutlass.formats.fp8 import FP8Tensor
from nvfp4_cutlass.nn import fp8

FP8_KINDS = ["fp8", "fp8-rows", "fp8-blocks", "fp8-blocks-modelopt"]


def made(model_type="llama", **settings):
    pytest.importorskip("transformers")
    return Made(model_type, **settings).quantize("up_proj")


def fp8_layer(kind, device):
    parts, meant = encode(torch.randn(80, 144), kind)
    scale = parts.get("weight_scale", parts.get("weight_scale_inv")).float()
    weight = FP8Tensor(parts["weight"].view(torch.uint8), torch.atleast_2d(scale))
    layer = fp8.FP8Linear(weight, torch.nn.Parameter(torch.randn(80)))
    return layer.to(device, torch.float16), meant.to(device)


@pytest.mark.parametrize("piece", [1000, 10**6])
@pytest.mark.parametrize("kind", FP8_KINDS[:3])
def test_an_fp8_layer_and_its_gradients(device, monkeypatch, kind, piece):
    monkeypatch.setattr(fp8, "_PIECE_VALUES", piece)
    layer, meant = fp8_layer(kind, device)
    assert torch.equal(layer.weight.dequantize(), meant)
    x = torch.randn(2, 3, 144, device=device, dtype=torch.float16, requires_grad=True)
    grad, kept = torch.randn(2, 3, 80, device=device, dtype=torch.float16), []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: kept.append(t.nbytes) or t, lambda t: t
    ):
        y = layer(x)
    assert sum(kept) == layer.weight.nbytes
    y.backward(grad)
    for result, expected in (
        (y.detach(), x.detach().float() @ meant.T + layer.bias.detach()),
        (x.grad, grad.float() @ meant),
        (layer.bias.grad, grad.float().sum((0, 1))),
    ):
        assert relative_error(result.float(), expected) < torch.finfo(torch.float16).eps
    assert layer(x[:0]).shape == (0, 3, 80)


def test_an_fp8_layer_traces_as_one_graph(device):
    layer = fp8_layer("fp8-blocks", device)[0]
    x = torch.randn(3, 144, device=device, dtype=torch.float16)
    assert torch.equal(torch.compile(layer, backend="eager", fullgraph=True)(x), layer(x))


def test_fp8_on_a_gpu_warns_once(device, recwarn):
    fp8._warn_once.cache_clear()
    for _ in range(2):
        fp8_layer("fp8", device)
    slow = [warning for warning in recwarn if warning.category is nv.PerformanceWarning]
    assert len(slow) == (device.type == "cuda")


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


def test_what_compressed_tensors_is_not_written_for(tmp_path):
    model = made().quantize("lm_head", "fp8").loaded(tmp_path / "first")
    with pytest.raises(ValueError, match=r"layer 'lm_head': .*FP8Linear; use model\.save_"):
        nv.save_pretrained(model, tmp_path / "again")
