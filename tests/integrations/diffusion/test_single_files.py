"""from_single_file reads the producers' files as diffusers reads the floats that they mean."""

import json
import runpy
import sys
import types

import pytest
import torch
from safetensors.torch import load_file

import nvfp4_cutlass as nv
from nvfp4_cutlass.checkpoint.files import Entry
from nvfp4_cutlass.cli import main
from nvfp4_cutlass.formats.fp8 import FP8Tensor
from nvfp4_cutlass.nn.fp8 import FP8Linear
from tests.support.paths import ROOT

diffusers = pytest.importorskip("diffusers")
from diffusers.loaders import single_file_model, single_file_utils  # noqa: E402

from tests.support.diffusion import (  # noqa: E402
    assert_same,
    dtype_on,
    float_model,
    latents_of,
    output_of,
    pipeline_of,
)
from tests.support.diffusion_files import (  # noqa: E402
    nvfp4_parts,
    original_state,
    quantized_state,
    written,
)

pytestmark = pytest.mark.filterwarnings("ignore::nvfp4_cutlass.PerformanceWarning")
CPU, PREFIX = torch.device("cpu"), "model.diffusion_model."


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    """diffusers' converter for FLUX.1 has the real width as a constant, so it gets ours."""
    nv.register_diffusers()
    functions = single_file_model.SINGLE_FILE_LOADABLE_CLASSES["FluxTransformer2DModel"]
    usual = functions["checkpoint_mapping_fn"]
    constants = tuple(32 if each == 3072 else each for each in usual.__code__.co_consts)
    narrow = types.FunctionType(usual.__code__.replace(co_consts=constants), usual.__globals__)
    monkeypatch.setitem(functions, "checkpoint_mapping_fn", narrow)


class Case:
    def __init__(self, folder, family, producer="comfyui", **changes):
        model = float_model(family, **changes)
        model.save_config(folder / "config")
        self.folder, self.kind = folder, type(model)
        floats = original_state(family, model)
        self.stored, self.header, self.meant = quantized_state(floats, producer)

    def file(self, prefix="", **others):
        tensors = {prefix + key: value for key, value in self.stored.items()}
        return written(self.folder / "model.safetensors", tensors | others, self.header)

    def load(self, source=None, device=CPU, **keywords):
        usual = {"config": str(self.folder / "config"), "dtype": dtype_on(device), "device": device}
        return self.kind.from_single_file(source or self.file(), **usual | keywords)

    def twin(self, device=CPU):
        return self.load(dict(self.meant), device)


@pytest.mark.parametrize("family", ["flux", "flux2", "wan", "sd3", "qwen"])
@pytest.mark.parametrize(("producer", "prefix"), [("comfyui", ""), ("comfyui-markers", PREFIX)])
def test_comfyuis_files(family, producer, prefix, device, tmp_path):
    case = Case(tmp_path, family, producer)
    model, twin = case.load(case.file(prefix), device), case.twin(device)
    assert_same(output_of(model), output_of(twin))
    kinds = {type(m) for n, m in model.named_modules() if "time_embedder" not in n}
    assert {nv.NVFP4Linear, FP8Linear} <= kinds and torch.nn.Linear not in kinds
    for name, layer in twin.named_modules():
        if isinstance(layer, torch.nn.Linear):
            assert model.get_submodule(name).weight.shape == layer.weight.shape
    model.save_pretrained(tmp_path / "saved")
    again = nv.from_pretrained(tmp_path / "saved", device=device)
    assert torch.equal(output_of(again), output_of(model))


@pytest.mark.parametrize(
    "producer",
    ["bfl", "modelopt", "modelopt-swizzled", "modelopt-padded", "modelopt-padded-swizzled"],
)
@pytest.mark.parametrize("family", ["flux2", "wan"])
def test_modelopts_layouts(family, producer, tmp_path):
    case = Case(tmp_path, family, producer)
    assert_same(output_of(case.load()), output_of(case.twin()))


def test_no_weight_is_decoded_and_a_packed_one_is_read_once(tmp_path, monkeypatch):
    case, starts, read = Case(tmp_path, "flux"), [], Entry.read
    for kind in (nv.NVFP4Tensor, FP8Tensor):
        monkeypatch.delattr(kind, "dequantize")
    monkeypatch.setattr(Entry, "read", lambda entry: starts.append(entry.start) or read(entry))
    case.load()
    assert len(starts) == len(set(starts)) > 50


def wide_case(tmp_path, producer):
    """At real sizes, both layouts give the scales one shape. Only such layers are NVFP4 here."""
    case = Case(tmp_path, "qwen", producer, num_attention_heads=8)
    for key in [key for key in case.stored if key.endswith(".weight_scale_2")]:
        name = key.rpartition(".")[0]
        if case.meant[f"{name}.weight"].shape != (128, 128):
            case.stored = {k: v for k, v in case.stored.items() if k.rpartition(".")[0] != name}
            case.stored |= {k: v for k, v in case.meant.items() if k.rpartition(".")[0] == name}
    return case


@pytest.mark.parametrize(
    ("producer", "answer"),
    [("bfl", {"format": "modelopt"}), ("modelopt-swizzled", {"layout": "blocked"})],
)
def test_a_layout_that_the_file_does_not_tell_is_asked_for(producer, answer, tmp_path):
    case = wide_case(tmp_path, producer)
    with pytest.raises(ValueError, match="{}='{}'".format(*next(iter(answer.items())))):
        case.load()
    assert_same(output_of(case.load(**answer)), output_of(case.twin()))


def test_an_unmarked_file_of_flux_3_has_modelopts_layout(tmp_path):
    """diffusers' own code for these files is the oracle. The shapes would fit ComfyUI's too."""
    from diffusers.quantizers.bfl.utils import dequantize_nvfp4, quantize_nvfp4

    sizes = {"num_layers": 1, "num_single_layers": 1, "num_attention_heads": 1}
    floats = diffusers.Flux3Transformer2DModel(**sizes, joint_attention_dim=32, mlp_ratio=1.0)
    floats.save_config(tmp_path)
    state, name = floats.state_dict(), "single_transformer_blocks.0.attn.to_q"
    parts = quantize_nvfp4(state.pop(f"{name}.weight"))
    keys = (f"single_blocks.0.q_proj.weight{suffix}" for suffix in ("", "_scale", "_scale_2"))
    file = written(tmp_path / "model.safetensors", state | dict(zip(keys, parts, strict=True)))
    layer = type(floats).from_single_file(file, config=str(tmp_path)).get_submodule(name)
    torch.testing.assert_close(layer.weight.dequantize(), dequantize_nvfp4(*parts))


def test_a_state_dict_loads_and_is_left_as_it_was(tmp_path):
    case = Case(tmp_path, "sd3", "comfyui-markers")
    state = load_file(case.file())
    assert_same(output_of(case.load(state)), output_of(case.twin()))
    assert state.keys() == case.stored.keys()
    assert all(state[key].view(-1).view(torch.uint8).equal(value.view(-1).view(torch.uint8))
               for key, value in case.stored.items())  # fmt: skip


def test_a_file_with_a_whole_pipeline_and_no_config_given(tmp_path, monkeypatch):
    case = Case(tmp_path, "flux")
    twin = pipeline_of("flux", case.twin())
    twin.save_pretrained(tmp_path / "pipeline")
    known = {"pretrained_model_name_or_path": str(tmp_path / "pipeline")}
    monkeypatch.setitem(single_file_utils.DIFFUSERS_DEFAULT_PIPELINE_PATHS, "flux-schnell", known)
    others = {"text_encoders.t5.q.weight": torch.ones(4, 4, dtype=torch.int8)}
    file = case.file(PREFIX, **others, **{"vae.conv.bias": torch.ones(4)})
    assert_same(output_of(case.load(file, config=None)), output_of(twin.transformer))
    absent = dict.fromkeys(["vae", "text_encoder", "text_encoder_2", "tokenizer", "tokenizer_2"])
    pipeline = diffusers.FluxPipeline.from_single_file(file, dtype=torch.float32, **absent)
    assert isinstance(pipeline.transformer.transformer_blocks[0].attn.to_out[0], nv.NVFP4Linear)
    assert_same(latents_of(pipeline, CPU), latents_of(twin, CPU))


def test_tensors_that_were_left_in_plain_fp8(tmp_path):
    case = Case(tmp_path, "wan", "comfyui-markers")
    case.stored = {k: v for k, v in case.stored.items() if not k.startswith("blocks.0.ffn.0.")}
    plain = ["blocks.0.ffn.0.weight", "blocks.0.ffn.0.bias", "patch_embedding.weight"]
    for key in (*plain, "blocks.0.norm3.weight", "head.modulation"):
        case.stored[key] = case.meant[key].to(torch.float8_e4m3fn)
        case.meant[key] = case.stored[key].float()
    model = case.load()
    assert isinstance(model.blocks[0].ffn.net[0].proj, FP8Linear)
    assert_same(output_of(model), output_of(case.twin()))


def test_a_link_and_a_device_map(tmp_path, monkeypatch):
    case, asked = Case(tmp_path, "sd3"), []

    def download(repository, weights_name, **options):
        asked.append((repository, weights_name, options["revision"]))
        return case.file()

    monkeypatch.setattr(single_file_utils, "_get_model_file", download)
    link = "https://huggingface.co/owner/model/blob/main/nvfp4.safetensors"
    model = case.load(link, revision="v2", device_map="cpu")
    assert asked == [("owner/model", "nvfp4.safetensors", "v2")]
    assert_same(output_of(model), output_of(case.twin()))
    with pytest.raises(ValueError, match="onto one device, not by 'auto'"):
        case.load(device_map="auto")


def test_the_files_input_scales_serve_w4a4(tmp_path):
    layer = Case(tmp_path, "qwen").load(activations="checkpoint").img_in
    assert layer.activations == "nvfp4" and layer.input_scale == torch.tensor(0.01)


def test_a_padded_layer_without_a_bias_has_its_true_size(tmp_path):
    case = Case(tmp_path, "flux2", out_channels=12)
    parts, case.meant["final_layer.linear.weight"] = nvfp4_parts(torch.randn(12, 32), "comfyui")
    case.stored |= {f"final_layer.linear.{part}": value for part, value in parts.items()}
    assert len(parts["weight"]) == 16 and "final_layer.linear.bias" not in case.stored
    assert_same(output_of(case.load()), output_of(case.twin()))
    with pytest.warns(UserWarning, match="final_layer.linear has 12 outputs"):
        layer = nv.load_layers(case.file())["final_layer.linear"]
    torch.testing.assert_close(layer(torch.eye(32)).T, case.meant["final_layer.linear.weight"])
    parts["weight"][13] = 0x22
    with pytest.raises(ValueError, match=r"\[16, 32\], not \[12, 32\], and the rest is no padding"):
        case.load()


def drop(prefix):
    return lambda stored: [stored.pop(key) for key in list(stored) if key.startswith(prefix)]


def marker(name, **settings):
    value = torch.tensor(list(json.dumps(settings).encode()), dtype=torch.uint8)
    return lambda stored: stored.update({f"{name}.comfy_quant": value})


@pytest.mark.parametrize(
    ("family", "damage", "message"),
    [
        ("sd3", drop("joint_blocks.0.x_block.mlp.fc1"), "lacks tensors.*x_block.mlp.fc1"),
        ("wan", drop("blocks.0.ffn.2"), "lacks tensors.*blocks.0.ffn.net.2.bias"),
        ("qwen", drop("img_in.weight_scale_2"), "img_in.*(missing|not supported)"),
        ("qwen", lambda stored: stored.update({"extra.bias": torch.ones(2)}), "no place.*extra"),
        ("qwen", marker("img_in", format="nvfp4", convrot=True), "rotation"),
        ("qwen", lambda s: s.update({"img_in.svdquant_lora_a": torch.ones(2, 16)}), "svdquant"),
    ],
)
def test_what_would_not_be_the_saved_model_is_refused(family, damage, message, tmp_path):
    case = Case(tmp_path, family)
    damage(case.stored)
    with pytest.raises(ValueError, match=message):
        case.load()


def test_an_fp8_layer_that_has_lost_its_scale_is_refused(tmp_path):
    case = Case(tmp_path, "qwen")
    name = next(k for k, v in case.stored.items() if k.endswith("weight") and v.itemsize == 1
                and v.is_floating_point()).removesuffix(".weight")  # fmt: skip
    del case.stored[f"{name}.weight_scale"], case.stored[f"{name}.input_scale"]
    with pytest.raises(ValueError, match="weight_scale is missing"):
        case.load()


def test_padded_inputs_are_refused_by_name(tmp_path):
    case = Case(tmp_path, "qwen")
    with pytest.raises(ValueError, match="its 12 inputs are padded to 16"):
        case.load(in_channels=12)


@pytest.mark.parametrize(
    "change",
    [lambda w: w.T, lambda w: w.flip(-1), lambda w: w.mul(2), lambda w: w.chunk(2, dim=1)[0],
     lambda w: torch.cat([w[:, 8:], w[:, :8]], 1), lambda w: w.float()],
)  # fmt: skip
def test_a_converter_that_does_more_than_move_rows_is_refused(change, tmp_path, monkeypatch):
    def convert(checkpoint, **keywords):
        return checkpoint | {"img_in.weight": change(checkpoint["img_in.weight"])}

    case = Case(tmp_path, "qwen")
    case.stored["unconverted.bias"] = torch.ones(1)
    functions = single_file_model.SINGLE_FILE_LOADABLE_CLASSES[case.kind.__name__]
    monkeypatch.setitem(functions, "checkpoint_mapping_fn", convert)
    with pytest.raises(ValueError, match=r"img_in.*does more than split or reorder its rows"):
        case.load()


def test_nunchaku_is_refused_by_name(tmp_path, capsys):
    case = Case(tmp_path, "qwen")
    case.header, case.stored = None, {
        "transformer_blocks.0.attn.to_qkv.qweight": torch.zeros(96, 16, dtype=torch.int8),
        "transformer_blocks.0.attn.to_qkv.wscales": torch.ones(2, 96).to(torch.float8_e4m3fn),
        "transformer_blocks.0.attn.to_qkv.proj_down": torch.ones(32, 8),
    }  # fmt: skip
    with pytest.raises(ValueError, match="Nunchaku"):
        case.load()
    assert main(["inspect", case.file()]) == 1 and "Nunchaku" in capsys.readouterr().out


def test_a_file_of_floats_loads_as_before(tmp_path):
    case = Case(tmp_path, "sd3")
    model = case.load(written(tmp_path / "floats.safetensors", case.meant))
    assert not hasattr(model, "hf_quantizer") and "quantization_config" not in model.config
    assert torch.equal(output_of(model), output_of(case.twin()))


def test_the_example(tmp_path, monkeypatch):
    transformers = pytest.importorskip("transformers")
    from PIL import Image

    from tests.support.exports import byte_tokenizer

    case, tokenizer = Case(tmp_path, "flux"), byte_tokenizer()
    tokenizer.pad_token, tokenizer.model_max_length = tokenizer.convert_ids_to_tokens(0), 8
    sizes = {"vocab_size": len(tokenizer), "hidden_size": 32, "num_hidden_layers": 1}
    clip = transformers.CLIPTextConfig(**sizes, intermediate_size=32, num_attention_heads=1)
    t5 = transformers.T5Config(vocab_size=len(tokenizer), d_model=32, d_ff=32, num_layers=1)
    diffusers.FluxPipeline(
        diffusers.FlowMatchEulerDiscreteScheduler(),
        diffusers.AutoencoderKL(
            block_out_channels=(2,),
            norm_num_groups=1,
            shift_factor=0.0,
            mid_block_add_attention=False,
        ),
        *(transformers.CLIPTextModel(clip), tokenizer, transformers.T5EncoderModel(t5), tokenizer),
        case.twin(),
    ).save_pretrained(tmp_path / "pipeline")
    arguments = [
        case.file(),
        tmp_path / "pipeline",
        "A fox",
        "--steps",
        1,
        "--out",
        tmp_path / "a.png",
    ]
    monkeypatch.setattr(sys, "argv", ["example", *map(str, arguments)])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    usual = diffusers.FluxPipeline.__call__
    monkeypatch.setattr(
        diffusers.FluxPipeline, "__call__", lambda *a, **k: usual(*a, **k, height=8, width=8)
    )
    pipe = runpy.run_path(ROOT / "examples" / "text_to_image.py")["pipe"]
    assert isinstance(pipe.transformer.x_embedder, nv.NVFP4Linear | FP8Linear)
    with Image.open(tmp_path / "a.png") as image:
        assert image.size == (8, 8) and len(image.getcolors()) > 8
