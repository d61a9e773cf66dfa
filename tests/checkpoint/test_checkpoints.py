import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import nvfp4_cutlass as nv
from tests.support.oracle import block, filled, random_bytes, values_of
from tests.support.paths import DATA
from tests.support.producers import encode

SAMPLES = DATA / "layers"
FORMATS = {
    "modelopt": "modelopt",
    "compressed_tensors": "compressed-tensors",
    "torchao": "torchao",
    "comfy_kitchen": "comfyui",
}
INDEX = "model.safetensors.index.json"
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]


def sample(name):
    return load_file(SAMPLES / f"{name}.safetensors")


def written(folder, tensors, metadata=None):
    file = folder / "written.safetensors"
    save_file({key: value for key, value in tensors.items() if value is not None}, file, metadata)
    return file


def assert_decodes(layer, expected):
    torch.testing.assert_close(layer.weight.dequantize().cpu(), expected, rtol=3e-7, atol=0)


def uint8(*shape, byte=0):
    return torch.full(shape, byte, dtype=torch.uint8)


def e4m3(*shape, byte=0x38):
    return uint8(*shape, byte=byte).view(torch.float8_e4m3fn)


@pytest.fixture
def sharded(tmp_path):
    """The ModelOpt sample, with its scales in another shard than its data."""
    tensors = sample("modelopt")
    weight_map = {key: SHARDS["scale" in key] for key in tensors}
    for shard in SHARDS:
        save_file({k: v for k, v in tensors.items() if weight_map[k] == shard}, tmp_path / shard)
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": weight_map}))
    return tmp_path


@pytest.mark.parametrize("is_named", [False, True])
@pytest.mark.parametrize("name", FORMATS)
def test_samples_decode_as_their_producers_do(device, name, is_named):
    format = FORMATS[name] if is_named else "auto"
    layers = nv.load_layers(SAMPLES / f"{name}.safetensors", format=format, device=device)
    assert list(layers) == ["layer"]
    expected = sample(name)["expected"]
    assert_decodes(layers["layer"], expected)
    identity = torch.eye(320, device=device, dtype=torch.bfloat16)
    torch.testing.assert_close(
        layers["layer"](identity).T.float().cpu(), expected, rtol=2**-8, atol=0
    )


def test_input_scales_become_multipliers():
    for name, scale in (("modelopt", 0.0014415922), ("compressed_tensors", 1 / 692)):
        layer = nv.load_layers(SAMPLES / f"{name}.safetensors")["layer"]
        assert (layer.activations, layer.input_scale.item()) == ("16bit", pytest.approx(scale))


def test_bias_and_pre_quant_scale(tmp_path):
    extra = {"layer.bias": torch.randn(192), "layer.pre_quant_scale": torch.rand(320)}
    layer = nv.load_layers(written(tmp_path, sample("modelopt") | extra))["layer"]
    assert torch.equal(layer.bias, extra["layer.bias"])
    assert torch.equal(layer.pre_quant_scale, extra["layer.pre_quant_scale"])


def test_layers_outlive_their_file(tmp_path):
    file = written(tmp_path, sample("modelopt"))
    layer = nv.load_layers(file)["layer"]
    file.write_bytes(bytes(file.stat().st_size))
    assert_decodes(layer, sample("modelopt")["expected"])


def test_our_own_state_dict_loads(tmp_path):
    layer = nv.NVFP4Linear(filled((3, 16), "cpu", global_scale=torch.tensor([1.0, 2.0, 3.0])))
    state = torch.nn.Sequential(layer).state_dict()
    assert_decodes(nv.load_layers(written(tmp_path, state))["0"], layer.weight.dequantize())
    with pytest.raises(ValueError, match="layer '0': format_version is 7"):
        nv.load_layers(written(tmp_path, state | {"0.format_version": torch.tensor(7)}))


def test_modelopt_and_comfyui_are_never_guessed(tmp_path):
    tensors = {
        "a.weight": uint8(128, 32, byte=0x72),
        "a.weight_scale": e4m3(128, 4),
        "a.weight_scale_2": torch.tensor(1.0),
    }

    def first_pair(file, **keywords):
        return nv.load_layers(file, **keywords)["a"].weight.dequantize()[0, :2].tolist()

    file = written(tmp_path, tensors)
    with pytest.raises(ValueError, match="ModelOpt or ComfyUI"):
        nv.load_layers(file)
    assert first_pair(file, format="modelopt") == [1, 6]
    assert first_pair(file, format="comfyui") == [6, 1]
    (tmp_path / "hf_quant_config.json").write_text("{}")
    assert first_pair(file) == [1, 6]

    marked = tensors | {"a.comfy_quant": marker(format="nvfp4")}
    assert first_pair(written(tmp_path, marked)) == [6, 1]
    assert first_pair(written(tmp_path, tensors, {"_quantization_metadata": "{}"})) == [6, 1]
    with pytest.raises(ValueError, match="marked as ComfyUI's"):
        nv.load_layers(file, format="modelopt")


@pytest.mark.parametrize("has_comfyui_entry", [False, True])
@pytest.mark.parametrize("rows", [48, 128])
def test_modelopts_diffusers_export(tmp_path, rows, layout, has_comfyui_entry):
    data, scales = random_bytes((rows, 64), "cpu")
    tensors = {
        "a.weight": data,
        "a.weight_scale": block(scales).view(128, 4) if layout == "blocked" else scales,
        "a.weight_scale_2": torch.tensor(1.0),
    }
    metadata = {"quantization_config": '{"quant_method": "modelopt", "quant_algo": "NVFP4"}'}
    if has_comfyui_entry:
        metadata["_quantization_metadata"] = '{"layers": {"a": {"format": "nvfp4"}}}'
    file, expected = written(tmp_path, tensors, metadata), values_of(data, scales).float()
    assert_decodes(nv.load_layers(file, format="modelopt", layout=layout)["a"], expected)
    if rows == 128:  # both layouts have one shape
        with pytest.raises(ValueError, match=r"layout='blocked' if .*layout='linear' if not"):
            nv.load_layers(file)
    else:
        assert_decodes(nv.load_layers(file)["a"], expected)


def marker(**settings):
    return torch.tensor(list(json.dumps(settings).encode()), dtype=torch.uint8)


def test_fp8_layers_load_beside_the_others(tmp_path):
    parts, meant = encode(torch.randn(4, 16), "fp8")
    parts["comfy_quant"] = marker(format="float8_e4m3fn")
    tensors = sample("comfy_kitchen") | {f"q.{part}": value for part, value in parts.items()}
    layers = nv.load_layers(written(tmp_path, tensors), format="comfyui")
    assert sorted(layers) == ["layer", "q"]
    torch.testing.assert_close(layers["q"](torch.eye(16)).T, meant)


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        ({"weight": torch.ones(4, 16, dtype=torch.int8), "weight_scale": torch.ones(4, 1)}, "I8"),
        (encode(torch.ones(2, 4, 16), "modelopt")[0], "stacked"),
        ({"weight": e4m3(128, 128), "weight_scale": uint8(128, 4, byte=127)}, "MXFP8"),
        ({"codes": uint8(4, 16), "factors": e4m3(4, 2)}, "unknown producer"),
    ],
)
def test_a_layer_is_left_out_only_on_request(tmp_path, parts, cause):
    header = {"_quantization_metadata": json.dumps({"layers": {"k": {"convrot": True}}})}
    tensors = sample("comfy_kitchen") | {f"k.{part}": value for part, value in parts.items()}
    file = written(tmp_path, tensors, header)
    with pytest.raises(ValueError, match=f"layer 'k': .*{cause}.*skip_unsupported=True"):
        nv.load_layers(file)
    assert list(nv.load_layers(file, skip_unsupported=True)) == ["layer"]


@pytest.mark.parametrize("value", [0.0, -1.0, torch.inf, torch.nan])
def test_a_useless_input_scale_is_left_out_aloud(tmp_path, value):
    file = written(tmp_path, sample("modelopt") | {"layer.input_scale": torch.tensor(value)})
    with pytest.warns(UserWarning, match="input scales .* left out: layer"):
        assert nv.load_layers(file)["layer"].input_scale is None


def test_an_all_zero_weight(tmp_path):
    parts = {"weight_scale": e4m3(192, 20, byte=0x7F), "weight_scale_2": torch.tensor(0.0)}
    file = written(tmp_path, sample("modelopt") | {f"layer.{k}": v for k, v in parts.items()})
    assert_decodes(nv.load_layers(file)["layer"], torch.zeros(192, 320))


def test_codes_stored_as_float4(tmp_path):
    tensors = sample("modelopt")
    tensors["layer.weight"] = tensors["layer.weight"].view(torch.float4_e2m1fn_x2)
    assert_decodes(nv.load_layers(written(tmp_path, tensors))["layer"], tensors["expected"])


@pytest.mark.parametrize("kind", ["modelopt", "compressed-tensors", "mxfp4"])
@pytest.mark.parametrize("lost", [600, 2100, 4096])
def test_a_file_whose_tail_is_zeros(tmp_path, kind, lost):
    parts = encode(torch.randn(64, 128) * torch.rand(64, 1), kind)[0]
    file = written(tmp_path, {f"a.{part}": value for part, value in parts.items()})
    file.write_bytes(file.read_bytes()[:-lost] + bytes(lost))
    with pytest.raises(ValueError, match=r"layer 'a': .*interrupted download"):
        nv.load_layers(file)


def test_a_git_lfs_pointer(tmp_path):
    text = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"
    (tmp_path / "model.safetensors").write_text(text)
    with pytest.raises(ValueError, match="Git LFS pointer"):
        nv.load_layers(tmp_path)


def transforms(*places):
    uses = [{"targets": ["Linear"], "location": place} for place in places]
    return {"transform_config": {"config_groups": {"R": {"type": "hadamard", "apply": uses}}}}


@pytest.mark.parametrize(
    ("settings", "is_refused"),
    [
        ({"rotation_config": {"block_size": 16}}, True),
        ({"hadamard_config": {"block_size": 16}}, True),
        ({"extra": {"spinquant_config": {"r4": True}}}, True),
        ({"algo_config": [{"name": "rotation"}]}, True),
        ({"hadamard_modules": ["down_proj"]}, True),
        ({"rotation_path": "r.bin"}, True),
        (transforms("weight_input", "input"), True),
        (transforms("k_cache"), True),
        (transforms("weight_input", "weight_output"), False),
        ({"rotation_config": None, "transform_config": {}}, False),
        ({"rotation_config": {"enabled": False, "block_size": 16}}, False),
        ({"ignore": ["model.rotation_head"]}, False),
    ],
)
@pytest.mark.parametrize("place", ["top", "text_config", "hf_quant_config.json", "header"])
def test_a_rotation_is_never_ignored(tmp_path, settings, is_refused, place):
    section = {"quantization_config": settings}
    header = {"quantization_config": json.dumps(settings)} if place == "header" else None
    file = written(tmp_path, sample("compressed_tensors"), header)
    if place.endswith(".json"):
        (tmp_path / place).write_text(json.dumps({"quantization": settings}))
    elif not header:
        (tmp_path / "config.json").write_text(
            json.dumps({place: section} if place != "top" else section)
        )
    if is_refused:
        with pytest.raises(ValueError, match="declares a rotation"):
            nv.load_layers(file)
    else:
        assert list(nv.load_layers(file)) == ["layer"]


@pytest.mark.parametrize("key", ["online_hadamard", "rotation", "quarot_config"])
def test_a_rotation_among_the_models_own_settings(tmp_path, key):
    file = written(tmp_path, sample("compressed_tensors"))
    own = {"rope_scaling": {"rotations": 32}, "use_rotate_half": True, "label2id": {"rotator": 1}}
    (tmp_path / "config.json").write_text(json.dumps(own | {key: False}))
    assert list(nv.load_layers(file)) == ["layer"]
    (tmp_path / "config.json").write_text(json.dumps({"text_config": own | {key: True}}))
    with pytest.raises(ValueError, match=f"{key} declares a rotation"):
        nv.load_layers(file)


def test_comfyui_padding_is_dropped(tmp_path):
    tensors = {
        "a.weight": uint8(32, 8, byte=0x22),
        "a.weight_scale": block(uint8(20, 1, byte=0x38), padding=0x7F).view(128, 4),
        "a.weight_scale_2": torch.tensor(1.0),
        "a.bias": torch.zeros(20),
    }
    assert_decodes(nv.load_layers(written(tmp_path, tensors))["a"], torch.ones(20, 16))


def test_torchao_with_linear_scales_and_no_global_scale(tmp_path):
    tensors = {"a._weight_qdata": uint8(4, 16, byte=0x22), "a._weight_scale": e4m3(4, 2)}
    metadata = {"a.weight": json.dumps({"_tensor_data_names": ["qdata", "scale"]})}
    assert_decodes(nv.load_layers(written(tmp_path, tensors, metadata))["a"], torch.ones(4, 32))


def test_shards(sharded):
    expected = sample("modelopt")["expected"]
    assert_decodes(nv.load_layers(sharded)["layer"], expected)
    index = sharded / INDEX
    index.write_text(index.read_text(), encoding="utf-8-sig")
    assert_decodes(nv.load_layers(index)["layer"], expected)
    index.unlink()
    (sharded / f"._{SHARDS[0]}").write_bytes(b"left by macOS")
    assert_decodes(nv.load_layers(sharded)["layer"], expected)


def test_a_missing_shard(sharded):
    (sharded / SHARDS[1]).unlink()
    with pytest.raises(FileNotFoundError, match=f"{SHARDS[1]}: .*missing.*'layer"):
        nv.load_layers(sharded)
    (sharded / INDEX).unlink()
    with pytest.raises(FileNotFoundError, match=f"{SHARDS[1]}: .*missing"):
        nv.load_layers(sharded)


def test_an_absurd_count_of_shards(sharded):
    (sharded / INDEX).unlink()
    file = (sharded / SHARDS[0]).rename(sharded / "model-00001-of-99999.safetensors")
    with pytest.raises(FileNotFoundError, match="this shard is missing"):
        nv.load_layers(sharded)
    file.rename(sharded / "model-00001-of-9999999999.safetensors")
    with pytest.raises(ValueError, match="9,999,999,999 shards, but the limit is 99,999"):
        nv.load_layers(sharded)


@pytest.mark.parametrize("length", [0, 20, -1])
def test_a_truncated_shard(sharded, length):
    file = sharded / SHARDS[1]
    file.write_bytes(file.read_bytes()[:length])
    with pytest.raises(ValueError, match=f"{SHARDS[1]}: truncated.*'layer"):
        nv.load_layers(sharded)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"weight_map": {', "not valid JSON"),
        pytest.param("[" * 100_000, "not valid JSON", id="deep"),
        ("[]", "must hold a JSON object"),
        ("{}", "must have a weight_map"),
        ('{"weight_map": {"a": "../b.safetensors"}}', "must map to a file in this folder"),
        (json.dumps({"weight_map": {"gone": SHARDS[0]}}), "lacks 'gone'"),
    ],
)
def test_a_bad_index(sharded, text, message):
    (sharded / INDEX).write_text(text)
    with pytest.raises(ValueError, match=message):
        nv.load_layers(sharded)


DAMAGE = [
    ("modelopt", {"weight_scale": None}, "weight_scale is missing"),
    ("modelopt", {"weight_scale_2": None}, "weight_scale_2 is missing"),
    ("modelopt", {"weight": None}, "packed weight is missing"),
    ("modelopt", {"weight_scale": e4m3(192, 20, byte=0x7F)}, "NaN"),
    ("modelopt", {"weight_scale": e4m3(192, 20, byte=0xB8)}, "negative"),
    ("modelopt", {"weight_scale": e4m3(192, 21)}, r"must have shape \[192, 20\]"),
    ("modelopt", {"weight_scale_2": torch.tensor(torch.nan)}, "must be finite"),
    ("modelopt", {"weight_scale_2": torch.tensor(0.0)}, "global scale is zero"),
    ("modelopt", {"weight_scale": e4m3(192, 20, byte=0)}, "all of its scales are zero"),
    ("modelopt", {"weight": uint8(192, 160)}, "codes is zero .*interrupted download"),
    ("modelopt", {"bias": torch.ones(7)}, r"bias must be floats of shape \[192\]"),
    ("modelopt", {"weight": uint8(192, 40).to(torch.uint32), "scales": uint8(192, 20)}, "MLX"),
    ("modelopt", {"weight.absmax": torch.ones(960)}, "bitsandbytes"),
    ("modelopt", {"weight": torch.zeros(192, 320).to(torch.float8_e4m3fn)}, "a weight_scale_2"),
    ("modelopt", {"input_scale": torch.ones(320)}, "an input scale for each channel"),
    ("modelopt", {"act_scales": torch.ones(320)}, "act_scales, which is not"),
    ("modelopt", {"output_scale": torch.ones(192)}, "output_scale, which is not"),
    ("modelopt", {"smooth_scale": torch.ones(1)}, "smooth_scale, which is not"),
    ("modelopt", {"weight": uint8(2, 192, 160)}, "mixture-of-experts"),
    ("modelopt", {"qweight": torch.zeros(40, 192, dtype=torch.int32)}, "GPTQ"),
    ("compressed_tensors", {"weight_global_scale": None}, "weight_global_scale is missing"),
    ("compressed_tensors", {"weight_global_scale": torch.tensor([torch.inf])}, "finite"),
    ("compressed_tensors", {"weight_scale": uint8(192, 10)}, r"must have shape \[192, 20\]"),
    ("compressed_tensors", {"weight_packed": torch.zeros(192, 40).int()}, "integer"),
    ("compressed_tensors", {"weight_zero_point": torch.ones(1)}, "weight_zero_point"),
    ("torchao", {"_weight_per_tensor_scale": None}, "per_tensor_scale is missing"),
    ("comfy_kitchen", {"weight_scale": e4m3(256, 20, byte=0xFF)}, "NaN"),
]


@pytest.mark.parametrize(("name", "changes", "cause"), DAMAGE)
def test_errors_name_the_file_the_layer_and_the_cause(tmp_path, name, changes, cause):
    file = written(tmp_path, sample(name) | {f"layer.{key}": v for key, v in changes.items()})
    with pytest.raises(ValueError, match=f"{file.name}: layer 'layer': .*{cause}"):
        nv.load_layers(file)


def test_unused_cache_scales_are_announced(tmp_path):
    file = written(tmp_path, sample("modelopt") | {"layer.k_scale": torch.tensor(1.0)})
    with pytest.warns(UserWarning, match="layer.k_scale"):
        assert list(nv.load_layers(file)) == ["layer"]


def test_what_is_not_an_nvfp4_checkpoint(tmp_path):
    with pytest.raises(FileNotFoundError, match="no such file"):
        nv.load_layers(tmp_path / "absent")
    torch.save({}, tmp_path / "model.bin")
    with pytest.raises(FileNotFoundError, match=r"no \.safetensors file"):
        nv.load_layers(tmp_path)
    with pytest.raises(ValueError, match="not a safetensors file"):
        nv.load_layers(tmp_path / "model.bin")
    with pytest.raises(ValueError, match="no NVFP4 layer"):
        nv.load_layers(written(tmp_path, {"a.weight": torch.ones(4, 16)}))
    with pytest.raises(ValueError, match="format must be one of"):
        nv.load_layers(tmp_path, format="gguf")
    with pytest.raises(ValueError, match="where torchao has"):
        nv.load_layers(SAMPLES / "modelopt.safetensors", format="torchao")
