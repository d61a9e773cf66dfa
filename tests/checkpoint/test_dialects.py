"""The other ways in which producers store NVFP4: orders, block sizes, names and calibration."""

import json

import pytest
import torch
from safetensors.torch import save_file

import nvfp4_cutlass as nv
from tests.support.oracle import block, random_bytes, values_of
from tests.support.producers import E4M3, Made, encode

MODELOPT = {"quant_method": "modelopt", "quant_algo": "NVFP4"}


def folder_with(folder, parts, settings, place="config.json"):
    """Writes one layer, named "a", and puts the settings in that file or in the header."""
    header = {"quantization_config": json.dumps(settings)} if place == "header" else None
    tensors = {f"a.{part}": value.contiguous() for part, value in parts.items()}
    save_file(tensors, folder / "model.safetensors", header)
    if place != "header":
        section = "quantization_config" if place == "config.json" else "quantization"
        (folder / place).write_text(json.dumps({section: settings}))
    return folder


def assert_decodes(folder, expected):
    result = nv.load_layers(folder)["a"].weight.dequantize()
    torch.testing.assert_close(result, expected.float(), rtol=3e-7, atol=0)


def swapped(codes):
    return codes << 4 | codes >> 4


@pytest.mark.parametrize("place", ["config.json", "hf_quant_config.json", "header"])
@pytest.mark.parametrize("rows", [48, 128])  # With 128, both layouts have one shape.
@pytest.mark.parametrize("swaps", [False, True])
def test_a_declared_order(tmp_path, place, rows, swaps, layout):
    data, scales = random_bytes((rows, 64), "cpu")
    parts = {
        "weight": swapped(data) if swaps else data,
        "weight_scale": block(scales).view(128, 4) if layout == "blocked" else scales,
        "weight_scale_2": torch.tensor(1.0),
    }
    settings = MODELOPT | {
        "swap_weight_nibbles": swaps,
        "checkpoint_weight_scale_layout": layout.replace("blocked", "swizzled"),
    }
    assert_decodes(folder_with(tmp_path, parts, settings, place), values_of(data, scales))


@pytest.mark.parametrize("setting", ["swap_weight_nibbles", "checkpoint_uses_packed_qkv"])
def test_a_model_with_swapped_nibbles(tmp_path, setting):
    pytest.importorskip("transformers")
    source = Made("llama").quantize("_proj")
    source.tensors |= {k: swapped(v) for k, v in source.tensors.items() if v.dtype == torch.uint8}
    source.config["quantization_config"][setting] = True
    source.loaded(tmp_path)


@pytest.mark.parametrize(
    ("kind", "settings", "cause"),
    [
        ("modelopt", {"swap_weight_nibbles": "false"}, r"must be one of \[false, true\]"),
        ("modelopt", {"swap_weight_nibbles": True, "b": {"swap_weight_nibbles": False}}, "same"),
        ("modelopt", {"checkpoint_weight_scale_layout": "shuffled"}, 'got "shuffled"'),
        ("compressed-tensors", {"swap_weight_nibbles": True}, "only for NVFP4 matrices under"),
        ("mxfp4", {"checkpoint_weight_scale_layout": "swizzled"}, "only for NVFP4 matrices under"),
        ("comfyui", {"swap_weight_nibbles": False}, "ComfyUI's, but the settings declare another"),
    ],
)
def test_an_order_that_cannot_be_followed(tmp_path, kind, settings, cause):
    parts = encode(torch.randn(128, 64), kind)[0]
    if kind == "comfyui":
        parts["comfy_quant"] = torch.tensor(list(b"{}"), dtype=torch.uint8)
    with pytest.raises(ValueError, match=cause):
        nv.load_layers(folder_with(tmp_path, parts, MODELOPT | settings))


@pytest.mark.parametrize("size", [32, 128])
@pytest.mark.parametrize("kind", ["modelopt", "compressed-tensors"])
def test_larger_blocks(tmp_path, kind, size):
    parts, meant = encode(torch.randn(24, 256), kind, size)
    settings = {"config_groups": {"0": {"weights": {"group_size": size}}}}
    assert_decodes(folder_with(tmp_path, parts, MODELOPT | settings), meant)
    with pytest.raises(ValueError, match=r"must have shape \[24, 16\].*group_size in the config"):
        nv.load_layers(folder_with(tmp_path, parts, MODELOPT))


def test_larger_blocks_with_swizzled_scales(tmp_path):
    parts, meant = encode(torch.randn(24, 64), "modelopt", 32)
    parts["weight_scale"] = block(parts["weight_scale"].view(torch.uint8)).view(128, 4).view(E4M3)
    settings = MODELOPT | {"group_size": 32, "checkpoint_weight_scale_layout": "swizzled"}
    assert_decodes(folder_with(tmp_path, parts, settings), meant)


def test_fp4_in_int8_is_told_from_integers_by_its_scales(tmp_path):
    parts, meant = encode(torch.randn(8, 64), "deepseek-fp4")
    assert_decodes(folder_with(tmp_path, parts, {}), meant)
    parts["scale"] = parts["scale"][:, :1]  # MXINT8 has a scale for every 32 bytes.
    with pytest.raises(ValueError, match=r"integer quantization \(I8\)"):
        nv.load_layers(folder_with(tmp_path, parts, {}))


def four_over_six(flags=(1, 1)):
    """Returns a weight of 100 x 48, padded to 128 x 64, and its values for a global scale of 1."""
    data, bits = random_bytes((128, 64), "cpu")
    parts = {
        "values": data,
        "scale_factors": (bits if flags == (1, 0) else block(bits)).flatten().view(E4M3),
        "amax": torch.tensor([3.0]),
        "metadata": torch.tensor([100, 48, 128, 64, *flags]),
    }
    parts = {f"quantized_weight_{part}": value for part, value in parts.items()}
    return parts, values_of(data, bits)[:100, :48]


@pytest.mark.parametrize("flags", [(), (1, 1), (1, 0)])
@pytest.mark.parametrize(
    ("settings", "largest"),
    [
        ({"scale_rule": "mse"}, 6 * 256),
        ({"scale_rule": "static_4"}, 4 * 448),
        ({"scale_rule": "mse", "weight_scale_rule": "static_6"}, 6 * 448),
        ({"scale_rule": "static_6", "module_config_overrides": {"a": {}}}, 6 * 256),
    ],
)
def test_four_over_six(tmp_path, flags, settings, largest):
    parts, values = four_over_six(flags)
    folder = folder_with(tmp_path, parts, {"quant_method": "fouroversix"} | settings)
    assert_decodes(folder, values * 3 / largest)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"quant_method": None}, "config.json, which is missing"),
        ({"dtype": "if4"}, "Four Over Six's if4"),
        ({"dtype": "nvfp4", "weight_dtype": "nvint4"}, "Four Over Six's nvint4"),
        ({"scale_rule": "new"}, "scale_rule is 'new'"),
        ({"module_config_overrides": {"model.a": {}}}, "'model.a', which is no stored layer"),
    ],
)
def test_four_over_six_is_never_guessed(tmp_path, settings, cause):
    folder = folder_with(tmp_path, four_over_six()[0], {"quant_method": "fouroversix"} | settings)
    with pytest.raises(ValueError, match=cause):
        nv.load_layers(folder)


@pytest.mark.parametrize(
    "names",
    [
        ("codes", "factors", "top"),
        ("qweight", "scales", "weight_global_scale"),
        ("weight", "weight_sf", "weight_global_scale"),
        ("weight", "weight_scale", "alpha"),
    ],
)
def test_an_unknown_producers_nvfp4_is_refused_as_that(tmp_path, names):
    pytest.importorskip("transformers")
    source = Made("llama").quantize("_proj")
    for usual, own in zip(("weight", "weight_scale", "weight_scale_2"), names, strict=True):
        source.rename(rf"_proj\.{usual}$", f"_proj.{own}")
    for load in (nv.from_pretrained, nv.load_layers):
        with pytest.raises(ValueError, match=f"unknown producer's NVFP4 .*{names[0]}") as caught:
            load(source.write(tmp_path))
        assert "no NVFP4" not in str(caught.value)


def test_fp4_that_is_only_declared(tmp_path):
    folder = folder_with(tmp_path, {"weight": torch.ones(4, 16)}, MODELOPT)
    with pytest.raises(ValueError, match="declare FP4, but no tensors are packed"):
        nv.load_layers(folder)


CALIBRATION = [
    "k_global_scale", "q_max", "kv_cache_scaling_factor", "k_cache_offset", "prob_output_scale",
    "softmax_quantizer._amax", "k_proj.k_bias",
    *(
        f"{layer}.{name}"
        for layer in ("q_proj", "o_proj")  # The first is quantized, and the second is not.
        for name in (
            "input_scale_2", "input_zero_point", "input_amax", "act_max", "act_scale",
            "scale_input", "input_quantizer.scale", "output_global_scale", "weight_amax",
        )
    ),
]  # fmt: skip


def test_calibration_under_any_producers_names(tmp_path):
    pytest.importorskip("transformers")
    source = Made("llama").quantize("q_proj")
    source.tensors |= {f"model.layers.0.self_attn.{n}": torch.tensor(3.0) for n in CALIBRATION}
    source.tensors["model.layers.0.self_attn.q_proj.input_amax"] = torch.rand(64)
    with pytest.warns(UserWarning, match="cache is not quantized"):
        source.loaded(tmp_path)


@pytest.mark.parametrize(
    "name",
    ["q_bias", "o_proj.input_scale", "o_proj.input_quantizer._pre_quant_scale", "act_scales"],
)
def test_what_could_change_a_float_layer_is_not_taken_for_calibration(tmp_path, name):
    pytest.importorskip("transformers")
    source = Made("llama").quantize("q_proj")
    source.tensors[f"model.layers.0.self_attn.{name}"] = torch.rand(64)
    with pytest.raises(ValueError, match=f"no place for: .*{name}"):
        source.loaded(tmp_path)
