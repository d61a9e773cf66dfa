"""save_pretrained."""

import json
import multiprocessing
import os
import signal
from pathlib import Path

import pytest
import torch
from producers import SIZES, TOKENS, Made, as_a_server_reads, logits_of, relative_error
from safetensors.torch import load_file

import nvfp4_cutlass as nv
from nvfp4_cutlass.checkpoint.staging import staged

transformers = pytest.importorskip("transformers")

from test_expert_models import CASES, EXPERTS, ROUTED, SETTINGS, made  # noqa: E402

MODELS = Path(__file__).parent / "data" / "models"
LATENT = dict(
    ROUTED, q_lora_rank=32, kv_lora_rank=32, qk_rope_head_dim=16, qk_nope_head_dim=16,
    v_head_dim=16, num_key_value_heads=4, n_group=1, topk_group=1, first_k_dense_replace=0,
)  # fmt: skip


def llama():
    return nv.quantize_model(Made("llama").model)


def settings_of(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def contents(folder):
    return {str(p.relative_to(folder)): p.is_dir() or p.read_bytes() for p in folder.rglob("*")}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("method", ["max", "search"])
@pytest.mark.parametrize(
    ("model_type", "settings"),
    [("llama", {}), ("mixtral", SETTINGS["mixtral"]), ("deepseek_v3", LATENT)],
)
def test_a_server_gets_the_logits_that_we_get(tmp_path, model_type, settings, method):
    model = Made(model_type, **settings).model
    for parameter in model.parameters():
        parameter *= 2 ** torch.rand(parameter.shape[:-1])[..., None] * 2 ** -torch.rand(())
    nv.save_pretrained(nv.quantize_model(model, method=method), tmp_path)
    assert relative_error(logits_of(as_a_server_reads(tmp_path, model)), logits_of(model)) < 1e-5


def test_siblings_that_differ_are_named(tmp_path):
    model = Made("llama").quantize(r"\.\w_proj").loaded(tmp_path / "first")
    with pytest.warns(UserWarning, match=r"q_proj, \S+k_proj, \S+v_proj\. "):
        nv.save_pretrained(model, tmp_path / "again")
    served = as_a_server_reads(tmp_path / "again", model)
    assert relative_error(logits_of(served), logits_of(model)) > 0.01
    model = nv.quantize_model(Made("llama").model, ignore=[..., "up_proj"])
    with pytest.warns(UserWarning, match=r"gate_proj, \S+up_proj\. "):
        nv.save_pretrained(model, tmp_path / "half")


@pytest.mark.filterwarnings("ignore:vLLM and SGLang")
@pytest.mark.parametrize(
    "name",
    [folder.name for folder in MODELS.glob("*/") if folder.is_dir() and "mxfp4" not in folder.name],
)
def test_a_load_and_save_loses_nothing(tmp_path, name):
    model = nv.from_pretrained(MODELS / name, device="cpu", activations="checkpoint")
    modes = {m.activations for m in model.modules() if hasattr(m, "activations")}
    assert modes == {"16bit" if name.endswith("a16") else "nvfp4"}
    nv.from_pretrained(MODELS / name, device="cpu").save_pretrained(tmp_path / "own")
    nv.save_pretrained(nv.from_pretrained(tmp_path / "own", device="cpu"), tmp_path / "again")
    again = nv.from_pretrained(tmp_path / "again", device="cpu", activations="checkpoint")
    torch.testing.assert_close(again.state_dict(), model.state_dict(), rtol=2e-7, atol=0)
    assert modes == {m.activations for m in again.modules() if hasattr(m, "activations")}
    if "-ct-" not in name:
        return
    ours, theirs = (load_file(f / "model.safetensors") for f in (tmp_path / "again", MODELS / name))
    ours, theirs = ({key: value.float() for key, value in each.items()} for each in (ours, theirs))
    torch.testing.assert_close(ours, theirs, rtol=2e-7, atol=0)
    ours, theirs = settings_of(tmp_path / "again"), settings_of(MODELS / name)
    assert (ours["format"], sorted(ours["ignore"])) == (theirs["format"], sorted(theirs["ignore"]))
    by_format = {group["format"]: group for group in theirs["config_groups"].values()}
    for group in ours["config_groups"].values():
        for part in ("weights", "input_activations"):
            wanted = by_format[group["format"]][part]
            assert group[part] == wanted or group[part].items() <= wanted.items()


@pytest.mark.filterwarnings("ignore:vLLM and SGLang")
@pytest.mark.parametrize(
    "case", ["no gate", "granite", "gpt-oss by modelopt", "llama 4", "fp8", "another activation"]
)
def test_loaded_experts(tmp_path, case):
    source = CASES[case][0]()
    nv.save_pretrained(source.loaded(tmp_path / "first"), tmp_path / "again")
    source.assert_same(nv.from_pretrained(tmp_path / "again", device="cpu"))


@pytest.mark.parametrize("kind", ["fp8", "fp8-rows", "fp8-blocks"])
def test_fp8_layers_and_a_quantized_embedding(tmp_path, kind):
    source = Made("gemma").quantize("embed_tokens").quantize("o_proj|down_proj", kind)
    model = source.loaded(tmp_path / "first")
    nv.save_pretrained(model, tmp_path / "again")
    again = nv.from_pretrained(tmp_path / "again", device="cpu")
    torch.testing.assert_close(again.state_dict(), model.state_dict(), rtol=2e-7, atol=0)
    schema = pytest.importorskip("compressed_tensors").QuantizationConfig
    assert len(schema.model_validate(settings_of(tmp_path / "again")).config_groups) == 2


@pytest.mark.parametrize("activations", ["16bit", "nvfp4"])
def test_an_expert_that_calibration_never_reached(device, tmp_path, activations):
    model = made(num_experts=8).model.to(device, torch.bfloat16)
    wanted = model.get_submodule(EXPERTS).down_proj.float()
    nv.quantize_model(model, method="search", activations=activations, calibration=[TOKENS[:, :2]])
    nv.save_pretrained(model, tmp_path / "ours")
    model.save_pretrained(tmp_path / "own")
    stored = load_file(tmp_path / "ours" / "model.safetensors")
    scales = [stored.get(f"{EXPERTS}.{e}.down_proj.input_global_scale") for e in range(8)]
    assert all(0 < s < torch.inf if activations == "nvfp4" else s is None for s in scales)
    for folder in tmp_path.iterdir():
        experts = nv.from_pretrained(folder, device=device, activations="checkpoint").get_submodule(
            EXPERTS
        )
        assert experts.activations == activations
        errors = (experts.down.dequantize() - wanted).norm(dim=(1, 2)) / wanted.norm(dim=(1, 2))
        assert errors.max() < 0.1


def test_input_scales_of_a_checkpoint_that_says_it_is_weight_only(tmp_path):
    source = Made("llama").quantize("o_proj|down_proj")
    for name in ("self_attn.o_proj", "mlp.down_proj"):
        source.tensors[f"model.layers.0.{name}.input_scale"] = torch.tensor(0.01)
    table = {"model.layers.0.mlp.down_proj": {"quant_algo": "W4A16_NVFP4"}}
    source.config["quantization_config"] |= {"quantized_layers": table}
    model = nv.from_pretrained(source.write(tmp_path), device="cpu", activations="checkpoint")
    layer = model.model.layers[0]
    assert (layer.self_attn.o_proj.activations, layer.mlp.down_proj.activations) == (
        "nvfp4",
        "16bit",
    )


def test_ignore_has_the_names_of_the_file(tmp_path):
    vision = dict(SIZES, model_type="clip_vision_model", image_size=16, patch_size=8)
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=dict(SIZES, model_type="llama")
    )
    model = transformers.LlavaForConditionalGeneration(config).eval()
    nv.save_pretrained(nv.quantize_model(model, ignore=[..., "vision_tower"]), tmp_path)
    stored, ignore = load_file(tmp_path / "model.safetensors"), settings_of(tmp_path)["ignore"]
    floats = [
        k for k, v in stored.items() if v.ndim == 2 and k.endswith(".weight") and "embed" not in k
    ]
    assert any(key.startswith("vision_tower.") for key in floats)
    assert {key.removesuffix(".weight") for key in floats} <= set(ignore)
    assert (
        relative_error(logits_of(nv.from_pretrained(tmp_path, device="cpu")), logits_of(model))
        < 1e-5
    )


def test_a_compiled_model_with_an_unused_temperature(tmp_path):
    model = llama()
    model.generation_config.temperature = 0.5
    nv.save_pretrained(torch.compile(model, backend="eager"), tmp_path)
    again = nv.from_pretrained(tmp_path, device="cpu")
    assert again.generation_config.temperature == 0.5
    assert relative_error(logits_of(again), logits_of(model)) < 1e-5


def test_a_folder_keeps_what_it_has(tmp_path, monkeypatch):
    (tmp_path / "tokenizer.json").write_text("mine")
    tmp_path.chmod(0o750)
    monkeypatch.chdir(tmp_path)
    nv.save_pretrained(llama(), ".")
    assert Path("tokenizer.json").read_text() == "mine" and tmp_path.stat().st_mode & 0o777 == 0o750
    assert len({file.stat().st_mode for file in Path().iterdir()}) == 1
    (tmp_path / "model-00001-of-00002.safetensors").write_text("stale")
    before, other = contents(tmp_path), llama()
    with pytest.raises(FileExistsError, match=r"already exists.*model\.safetensors.*overwrite"):
        nv.save_pretrained(other, tmp_path)
    assert contents(tmp_path) == before
    nv.save_pretrained(other, tmp_path, overwrite=True)
    assert before.keys() - contents(tmp_path).keys() == {"model-00001-of-00002.safetensors"}
    assert (
        relative_error(logits_of(nv.from_pretrained(tmp_path, device="cpu")), logits_of(other))
        < 1e-5
    )


@pytest.mark.parametrize(("step", "successes"), [("fsync", 0), ("rename", 4), ("rename", 7)])
def test_a_save_that_fails_changes_nothing(tmp_path, monkeypatch, step, successes):
    nv.save_pretrained(llama(), tmp_path)
    owner = os if step == "fsync" else Path
    before, usual, calls = contents(tmp_path), getattr(owner, step), []

    def fail_once(*args):
        calls.append(args)
        if len(calls) == successes + 1:
            raise OSError("disk full")
        return usual(*args)

    monkeypatch.setattr(owner, step, fail_once)
    with pytest.raises(OSError, match="disk full"):
        nv.save_pretrained(llama(), tmp_path, overwrite=True)
    assert contents(tmp_path) == before


def test_the_next_save_removes_what_a_killed_one_left(tmp_path):
    def die_while_saving():
        with staged(tmp_path / "model", False) as folder:
            (folder / "1.part").write_text("half")
            os.kill(os.getpid(), signal.SIGKILL)

    child = multiprocessing.get_context("fork").Process(target=die_while_saving)
    child.start()
    child.join()
    (left,) = tmp_path.iterdir()
    with pytest.raises(FileExistsError), staged(tmp_path / "model", False) as slower:
        assert not left.exists()
        nv.save_pretrained(llama(), tmp_path / "model")
        assert slower.exists()
    assert [path.name for path in tmp_path.iterdir()] == ["model"]
