"""A load and a save keep the draft head and the cache's scales, which transformers never loads."""

import copy
import shutil

import pytest
import torch

transformers = pytest.importorskip("transformers")

import nvfp4_cutlass as nv  # noqa: E402
from tests.support.exports import is_listed, quantize, settings_of, tensors_of  # noqa: E402
from tests.support.producers import Made, encode  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:.*cache scales go unused")
ATTENTION = "model.layers.0.self_attn"


def with_a_draft_head(pattern="o_proj"):
    source = Made("llama").quantize(pattern) if pattern else Made("llama")
    source.tensors |= {"mtp.fc.weight": torch.randn(64, 128), "mtp.norm.weight": torch.randn(64)}
    if not pattern:
        del source.config["quantization_config"]
    return source


def draft_of(tensors):
    return {key: value for key, value in tensors.items() if key.startswith("mtp.")}


def through_both_saves(source, folder):
    """Saves in place, first with the model's own method."""
    model = nv.from_pretrained(source.write(folder), device="cpu")
    for _ in range(2):
        model.save_pretrained(folder)
    model = copy.deepcopy(nv.from_pretrained(folder, device="cpu"))
    for _ in range(2):
        nv.save_pretrained(model, folder, overwrite=True)
    source.assert_same(nv.from_pretrained(folder, device="cpu"))
    return tensors_of(folder), settings_of(folder)


def test_a_float_draft_head(tmp_path):
    source = with_a_draft_head()
    stored, settings = through_both_saves(source, tmp_path)
    torch.testing.assert_close(draft_of(stored), draft_of(source.tensors), rtol=0, atol=0)
    assert is_listed("mtp.fc", settings["ignore"])


@pytest.mark.parametrize("kind", ["modelopt", "mxfp4"])
def test_a_quantized_draft_head(tmp_path, kind):
    source, name = with_a_draft_head(), "mtp.layers.0.o_proj"
    parts, meant = encode(torch.randn(32, 64) * torch.logspace(0, 2, 32)[:, None], kind)
    source.tensors |= {f"{name}.{part}": value for part, value in parts.items()}
    stored, settings = through_both_saves(source, tmp_path)
    assert is_listed("mtp.fc", settings["ignore"])
    assert is_listed(name, settings["ignore"]) == (kind == "mxfp4")
    if kind == "mxfp4":  # Its global scales differ between rows, so only its values are kept.
        assert torch.equal(stored[f"{name}.weight"].float(), meant)
    else:
        torch.testing.assert_close(nv.load_layers(tmp_path)[name].weight.dequantize(), meant)


def test_the_draft_head_of_a_model_that_transformers_loaded(tmp_path):
    source = with_a_draft_head(pattern=None)
    model = transformers.AutoModelForCausalLM.from_pretrained(source.write(tmp_path / "in"))
    nv.save_pretrained(nv.quantize_model(model, method="max"), tmp_path / "out")
    torch.testing.assert_close(draft_of(tensors_of(tmp_path / "out")), draft_of(source.tensors))


def test_a_draft_head_whose_file_is_gone(tmp_path):
    model = with_a_draft_head().loaded(tmp_path / "in")
    shutil.rmtree(tmp_path / "in")
    with pytest.raises(ValueError, match=r"changed or gone.*draft_head=False"):
        nv.save_pretrained(model, tmp_path / "out")
    nv.save_pretrained(model, tmp_path / "out", draft_head=False)
    assert not draft_of(tensors_of(tmp_path / "out"))


@pytest.mark.parametrize("head", ["mtp.layers.0", "model.layers.1"])
@pytest.mark.parametrize("experts", ["down_proj", "3.down_proj.weight"])
def test_the_command_declares_a_draft_head_float(tmp_path, head, experts):
    source = with_a_draft_head(pattern=None)
    source.config["num_nextn_predict_layers"] = 1
    shape = (4, 64, 32) if experts == "down_proj" else (64, 32)
    source.tensors[key := f"{head}.mlp.experts.{experts}"] = torch.randn(shape)
    assert quantize(source.write(tmp_path / "in"), tmp_path / "out") == 0
    assert torch.equal(tensors_of(tmp_path / "out")[key], source.tensors[key])
    ignore = settings_of(tmp_path / "out")["ignore"]
    assert is_listed(f"{head}.mlp.experts.0.gate_proj", ignore)
    assert is_listed("model.decoder.mlp.experts.0.up_proj", ignore) == ("mtp" not in head)
    assert not is_listed("model.layers.0.mlp.up_proj", ignore)


@pytest.mark.parametrize(
    "declared",
    [{}, {"kv_cache_quant_algo": "FP8"}, {"kv_cache_scheme": {"num_bits": 8, "type": "float"}}],
)
def test_the_cache_s_scales(tmp_path, declared):
    source = Made("llama").quantize("o_proj")
    source.config["quantization_config"] |= declared
    for side, scale in (("k", 0.25), ("v", 0.5)):
        source.tensors[f"{ATTENTION}.{side}_proj.{side}_scale"] = torch.tensor(scale)
    stored, settings = through_both_saves(source, tmp_path)
    names = ["k_scale", "v_scale"] if declared else ["k_proj.k_scale", "v_proj.v_scale"]
    assert [float(stored[f"{ATTENTION}.{name}"]) for name in names] == [0.25, 0.5]
    scheme = (
        pytest.importorskip("compressed_tensors").QuantizationConfig(**settings).kv_cache_scheme
    )
    assert (scheme.strategy, scheme.num_bits) == ("tensor", 8) if declared else scheme is None
