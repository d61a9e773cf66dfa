import copy
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode

import nvfp4_cutlass as nv
from tests.support.paths import MODELS
from tests.support.producers import TOKENS, logits_of, relative_error

transformers = pytest.importorskip("transformers")

NAMES = ["llama-ct-nvfp4", "llama-ct-nvfp4a16", "llama-modelopt-nvfp4"]
SAMPLES = sorted(folder.name for folder in MODELS.iterdir() if folder.is_dir())
DOWN = "model.layers.1.mlp.down_proj"
SIZES = dict(
    vocab_size=64, hidden_size=32, intermediate_size=48, num_hidden_layers=1, num_attention_heads=2
)  # fmt: skip


def layers_of(model):
    return {name: m for name, m in model.named_modules() if isinstance(m, nv.NVFP4Linear)}


def load(name=NAMES[0], **keywords):
    return nv.from_pretrained(MODELS / name, **{"device": "cpu", **keywords})


def small_model(kind, **settings):
    config = transformers.AutoConfig.for_model(kind, **SIZES, **settings)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def edited(tmp_path, tensors=None, settings=None):
    folder = shutil.copytree(MODELS / NAMES[0], tmp_path / "edited")
    state = load_file(MODELS / NAMES[0] / "model.safetensors") | (tensors or {})
    save_file({k: v for k, v in state.items() if v is not None}, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text()) | (settings or {})
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("name", SAMPLES)
def test_every_sample_stays_small_and_gives_its_logits(device, name):
    expected = load_file(MODELS / f"{name}.expected.safetensors")
    model = load(name, device=device)
    assert model.dtype == torch.bfloat16
    assert relative_error(logits_of(model, expected["input_ids"]), expected["logits"]) < 0.02
    # MXFP4 grows by 5.9%, and by a global scale for each of these short rows.
    stored = (MODELS / name / "model.safetensors").stat().st_size
    assert model.get_memory_footprint() < stored * (1.1 if "mxfp4" in name else 1)


@pytest.mark.parametrize("name", SAMPLES)
def test_float32_logits(name):
    expected = load_file(MODELS / f"{name}.expected.safetensors")
    logits = logits_of(load(name, dtype=torch.float32), expected["input_ids"])
    torch.testing.assert_close(logits, expected["logits"], rtol=1e-5, atol=2e-5)


@pytest.mark.parametrize("dtype", [None, torch.float16])
@pytest.mark.parametrize("name", NAMES)
def test_16bit_logits(device, name, dtype):
    expected = load_file(MODELS / f"{name}.expected.safetensors")
    model = load(name, device=device, dtype=dtype)
    assert model.dtype == (dtype or torch.bfloat16)
    assert [layer.weight.dtype for layer in layers_of(model).values()] == [model.dtype] * 14
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert {t.device for t in [*model.parameters(), *model.buffers()]} == {device}
    # About 30 roundings in a row, each of up to eps / 2, add up as their square root.
    error = relative_error(logits_of(model, expected["input_ids"]), expected["logits"])
    assert error < 3 * torch.finfo(model.dtype).eps


@pytest.mark.parametrize("name", NAMES)
def test_nvfp4_activations(device, name):
    model = load(name, device=device, activations="nvfp4")
    for layer in layers_of(model).values():
        assert (layer.activations, layer.input_scale is None) == ("nvfp4", name.endswith("a16"))
    # Four bits cost each layer's input about a tenth of its norm.
    assert 0.05 < relative_error(logits_of(model), logits_of(load(name))) < 0.5


def test_generate_picks_the_likeliest_tokens(device):
    model = load(device=device, dtype=torch.float16)
    assert model.generation_config.eos_token_id == 2
    tokens = model.generate(TOKENS.to(device), max_new_tokens=6, do_sample=False).cpu()
    assert tokens.shape == (1, 18)
    exact = logits_of(load(dtype=torch.float32), tokens)[0, 11:-1]
    assert (exact.amax(-1) - exact.gather(1, tokens[0, 12:, None])[:, 0]).max() < 0.02


def test_loading_makes_no_float_copy_of_a_quantized_weight():
    sizes = []

    class FloatSizes(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and not result.is_meta and result.ndim == 2:
                holds = result.untyped_storage().nbytes()
                if result.element_size() > 1 and holds >= result.nbytes:
                    sizes.append(tuple(result.shape))
            return result

    with pytest.MonkeyPatch.context() as patch, FloatSizes():
        patch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")  # a mode sees only its own thread
        model = load(dtype=torch.float16)
    assert (256, 192) in sizes  # the embedding
    assert not {tuple(layer.weight.shape) for layer in layers_of(model).values()} & set(sizes)


@pytest.mark.parametrize(
    ("tensors", "settings", "message"),
    [
        ({"model.norm.weight": None}, {}, "lacks tensors .*model.norm.weight"),
        ({"model.extra.weight": torch.ones(2)}, {}, "no place for: model.extra.weight"),
        ({f"{DOWN}.bias": torch.ones(192)}, {}, f"no place for: {DOWN}.bias"),
        ({f"{DOWN}.weight_global_scale": None}, {}, f"layer '{DOWN}': weight_global_scale"),
        (
            {},
            {"intermediate_size": 480},
            r"down_proj': its shape contradicts config.json: the weight is \[192, 464",
        ),
        ({}, {"num_hidden_layers": 1}, "no place for: model.layers.1"),
        ({}, {"architectures": ["Custom"], "model_type": "own"}, "architectures .*Custom"),
        ({}, {"vocab_size": 300}, r"contradict config.json: model.embed_tokens.weight is \[256"),
        ({}, {"quantization_config": {"block_structure": [96, 96]}}, "powers of two, got 96"),
        ({f"{DOWN}.weight": torch.ones(192, 464)}, {}, f"layer '{DOWN}': it has a weight,"),
        ({}, {"hidden_act": "SILU"}, "config.json: .*does not know 'SILU'"),
        ({}, {"num_hidden_layers": 10**9}, "num_hidden_layers is 1000000000, .* limit is 1,024"),
        ({}, {"num_nextn_predict_layers": 10**9}, "limit is 1,024"),
        ({}, {"vision_config": {"depths": [1, 10**9]}}, "depths is .*limit is 1,024"),
        ({}, {"n_routed_experts": 10**9}, "limit is 16,384"),
        ({}, {"num_attention_heads": 0}, "num_attention_heads must be at least 1"),
        ({}, {"num_key_value_heads": 0}, "num_key_value_heads must be at least 1"),
        ({}, {"hidden_size": "192"}, "config.json: .*hidden_size"),
        ({}, {"quantization_config": {"transform_config": {"u": 1}}}, "transform_config"),
        (
            {"model.layers.0.mlp.experts.0.w1.weight_packed": torch.zeros(4, 8, dtype=torch.uint8)},
            {},
            "no place for: model.layers.0.mlp.experts.0.w1",
        ),
    ],
)
def test_what_cannot_run_is_refused_by_name(tmp_path, tensors, settings, message):
    with pytest.raises(ValueError, match=message):
        nv.from_pretrained(edited(tmp_path, tensors, settings), device="cpu")


def test_the_generation_config(tmp_path):
    file = edited(tmp_path) / "generation_config.json"
    file.write_text('{"eos_token_id": [2, 7]}', encoding="utf-16")
    assert nv.from_pretrained(file.parent, device="cpu").generation_config.eos_token_id == [2, 7]
    file.write_text('{"eos_token_id": "2"}')
    with pytest.raises(ValueError, match=f"{file.name}: eos_token_id must be an integer"):
        nv.from_pretrained(file.parent, device="cpu")
    file.unlink()
    assert nv.from_pretrained(file.parent, device="cpu").generation_config.eos_token_id == 2


def test_bad_arguments(tmp_path):
    with pytest.raises(FileNotFoundError, match="no such folder"):
        nv.from_pretrained(str(tmp_path / "absent"))
    with pytest.raises(TypeError, match="dtype must be"):
        load(dtype="int8")
    with pytest.raises(ValueError, match="activations must be"):
        load(activations="fp8")
    with pytest.raises(ValueError, match="device or device_map, not both"):
        load(device_map="auto")
    with pytest.raises(TypeError, match="does not take quantization_config"):
        load(quantization_config={})
    with pytest.raises(TypeError, match="colour"):
        load(colour="red")


def test_quantize_model(device):
    model = small_model("llama", attention_bias=True).to(device, torch.float16)
    decoded = copy.deepcopy(model).to("cpu", torch.float32)
    assert nv.quantize_model(model, method="max", ignore=["lm_head", "layers.*.mlp"]) is model
    layers = layers_of(model)
    assert list(layers) == [f"model.layers.0.self_attn.{x}_proj" for x in "qkvo"]
    weights = [decoded.get_submodule(name).weight for name in layers]
    for fused in (weights[:3], weights[3:]):
        values = nv.quantize(torch.cat(fused)).dequantize()
        for weight, own in zip(fused, values.chunk(len(fused)), strict=True):
            weight.data = own
    assert relative_error(logits_of(model), logits_of(decoded)) < 3 * torch.finfo(torch.half).eps


def test_quantize_model_changes_all_or_nothing():
    model = torch.nn.Sequential(torch.nn.Linear(16, 24), torch.nn.Linear(24, 16))
    with pytest.raises(ValueError, match=r"layer '1'.*multiple of 16.*ignore"):
        nv.quantize_model(model)
    model[0].weight.data[3, 3] = torch.nan
    with pytest.raises(ValueError, match=r"layer '0'.*NaN"):
        nv.quantize_model(model, ignore="1")
    assert not layers_of(model)
    with pytest.raises(TypeError, match="layer 'out_proj'"):
        nv.quantize_model(torch.nn.MultiheadAttention(16, 2))
    model = torch.nn.ModuleDict({"experts": torch.nn.ParameterList([torch.ones(2, 16, 16)])})
    with pytest.raises(ValueError, match=r"experts': mixture-of-experts"):
        nv.quantize_model(model)


@pytest.mark.parametrize("activations", ["16bit", "nvfp4"])
@pytest.mark.parametrize("name", [NAMES[0], NAMES[2]])
def test_saving_and_loading_again(device, tmp_path, name, activations):
    model = load(name, device=device, activations=activations)
    nv.save_pretrained(model, tmp_path / "new" / "model")
    again = nv.from_pretrained(tmp_path / "new" / "model", device=device, activations=activations)
    for layer_name, layer in layers_of(again).items():
        source = model.get_submodule(layer_name)
        torch.testing.assert_close(
            layer.weight.dequantize(), source.weight.dequantize(), rtol=3e-7, atol=0
        )
        torch.testing.assert_close(layer.input_scale, source.input_scale, rtol=3e-7, atol=0)
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["model"]


# Biases with a tied head that gets quantized, and a head that is stored under another name.
@pytest.mark.parametrize(
    ("kind", "settings"),
    [("qwen2", {"tie_word_embeddings": True, "num_key_value_heads": 1}), ("gpt_neox", {})],
)
@pytest.mark.parametrize("ignore", [(), ("mlp", "lm_head")])
def test_other_architectures(tmp_path, kind, settings, ignore):
    model = nv.quantize_model(small_model(kind, **settings), ignore=ignore)
    model.tie_weights()
    nv.save_pretrained(model, tmp_path / "converted")
    model.save_pretrained(tmp_path / "own")
    for folder in tmp_path.iterdir():
        again = nv.from_pretrained(folder, device="cpu")
        assert list(layers_of(again)) == list(layers_of(model))
        torch.testing.assert_close(logits_of(again), logits_of(model))


@pytest.mark.parametrize("name", NAMES[:2])
def test_transformers_reads_what_we_save(tmp_path, name):
    pytest.importorskip("compressed_tensors")
    nv.save_pretrained(load(name), tmp_path)
    ours, original = (
        transformers.AutoModelForCausalLM.from_pretrained(folder)
        for folder in (tmp_path, MODELS / name)
    )
    assert torch.equal(logits_of(ours), logits_of(original))


@pytest.mark.parametrize(
    ("attribute", "value", "cause"),
    [
        ("pre_quant_scale", torch.ones(464), "pre_quant_scale"),
        ("weight_global_scale", torch.arange(1.0, 193), "differ between rows"),
        ("weight_global_scale", torch.zeros(1), "reciprocal"),
        ("input_scale", None, "without a calibrated input_scale"),
    ],
)
def test_saving_refuses_by_layer_name(tmp_path, attribute, value, cause):
    model = load(activations="nvfp4")
    setattr(model.get_submodule(DOWN), attribute, value)
    with pytest.raises(ValueError, match=f"layer '{DOWN}'.*{cause}"):
        nv.save_pretrained(model, tmp_path / "model")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("activations", ["16bit", "nvfp4"])
def test_lora_trains_through_peft(device, tmp_path, activations):
    peft = pytest.importorskip("peft")
    base = load(device=device, activations=activations)
    frozen = {name: buffer.clone() for name, buffer in base.named_buffers()}
    buffers = dict(base.named_buffers())
    model = peft.get_peft_model(base, peft.LoraConfig(r=4, target_modules="all-linear"))
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    assert len(trained) == 28
    optimizer, tokens, losses = torch.optim.Adam(trained, lr=1e-2), TOKENS.to(device), []
    for _ in range(8):
        optimizer.zero_grad()
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert all(parameter.grad.abs().max() > 0 for parameter in trained)
    assert losses[-1] < losses[0] / 2
    torch.testing.assert_close(buffers, frozen, rtol=0, atol=0)

    model.save_pretrained(tmp_path / "adapter")
    fresh = load(device=device, activations=activations)
    again = peft.PeftModel.from_pretrained(fresh, tmp_path / "adapter", torch_device=device.type)
    assert torch.equal(logits_of(again), logits_of(model))
    with pytest.raises(ValueError, match="peft adapter"):
        nv.save_pretrained(model, tmp_path / "model")
