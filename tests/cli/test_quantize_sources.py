"""The folders that the quantize command reads, and the files that it takes along."""

import json
import re

import pytest
import torch

transformers = pytest.importorskip("transformers")

from nvfp4_cutlass.integrations.hub import ModelFiles  # noqa: E402
from nvfp4_cutlass.models.stream import Job  # noqa: E402
from tests.support.expert_models import made  # noqa: E402
from tests.support.exports import add_tensors, built, quantize, settings_of, tensors_of  # noqa: E402
from tests.support.producers import Made  # noqa: E402


@pytest.fixture
def source(tmp_path):
    Made("llama", tie_word_embeddings=False).model.save_pretrained(tmp_path / "in")
    return tmp_path / "in"


def result_of(source):
    out = source.with_name(f"from {source.name}")
    assert quantize(source, out) == 0
    return {key: value.float() for key, value in tensors_of(out).items()}


def assert_equal(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=0, atol=0)


def change_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize("layout", ["split_experts", "stack_experts"])
def test_fp8_gives_what_its_values_would_in_floats(tmp_path, layout):
    source = getattr(made(), layout)("fp8-blocks").quantize(r"\.\w_proj", "fp8-blocks")
    source.config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [32, 64]}
    (source.write(tmp_path / "fp8") / "hf_quant_config.json").write_text("{}")
    source.model.save_pretrained(tmp_path / "floats")
    batches, cpu = [torch.randint(3, 64, (4, 32))], torch.device("cpu")
    for name in ("fp8", "floats"):
        job = Job(ModelFiles(tmp_path / name, "", {}), tmp_path / f"from {name}", ["o_proj"], False)
        job.calibrate(batches, "max", cpu)
        job.run("max", "nvfp4", cpu, 10**9)
    got, wanted = (tensors_of(tmp_path / f"from {name}") for name in ("fp8", "floats"))
    assert_equal(*({k: v.float() for k, v in each.items()} for each in (got, wanted)))
    assert not (tmp_path / "from fp8" / "hf_quant_config.json").exists()
    assert settings_of(tmp_path / "from fp8")["format"] == "nvfp4-pack-quantized"


@pytest.mark.parametrize("form", ["bin", "bin shards", "named in the config"])
def test_other_files_of_weights(tmp_path, source, form):
    tensors, wanted = tensors_of(source), result_of(source)
    other = source.rename(tmp_path / "other")
    (other / "model.safetensors").rename(other / "body.safetensors")
    if form == "bin":
        torch.save(tensors, other / "pytorch_model.bin")
    elif form == "bin shards":
        files = {key: f"pytorch_model-{n % 2}.bin" for n, key in enumerate(tensors)}
        for file in set(files.values()):
            torch.save({k: v for k, v in tensors.items() if files[k] == file}, other / file)
        (other / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    else:
        change_config(other, transformers_weights="body.safetensors")
    if "bin" in form:
        torch.save({"stray": torch.ones(1)}, other / "training_args.bin")
    assert_equal(result_of(other), wanted)
    assert "transformers_weights" not in (tmp_path / "from other" / "config.json").read_text()


def test_a_layer_that_no_format_holds_is_a_message(tmp_path, capsys):
    Made("gpt2").model.save_pretrained(tmp_path / "in")
    assert quantize(tmp_path / "in", tmp_path / "out") == 1
    assert "Conv1D is not supported" in capsys.readouterr().err


def test_a_pickle_with_more_than_tensors_is_refused(tmp_path, source, capsys):
    (source / "model.safetensors").unlink()
    torch.save({"weight": tmp_path}, source / "pytorch_model.bin")
    assert quantize(source, tmp_path / "out") == 1
    assert "holds more than tensors" in capsys.readouterr().err


def test_a_module_that_the_model_lacks_is_left_out_by_name(source):
    add_tensors(source, {"v_head.summary.weight": torch.ones(1, 64)})
    with pytest.warns(UserWarning, match=r"left out.*v_head\.summary\.weight"):
        assert "v_head.summary.weight" not in result_of(source)


@pytest.mark.parametrize("key", ["model.layers.1.mlp.up_proj.weight", "lm_head.bias"])
def test_a_tensor_that_config_json_forgot_is_refused(tmp_path, source, capsys, key):
    add_tensors(source, {key: torch.ones(64)})
    assert quantize(source, tmp_path / "out") == 1 and key in capsys.readouterr().err


def test_square_experts_in_the_older_order(tmp_path):
    built("Qwen3VLMoeForConditionalGeneration").save_pretrained(source := tmp_path / "in")
    text = json.loads((source / "config.json").read_text())["text_config"]
    change_config(source, text_config=text | {"moe_intermediate_size": 32})
    stacked = {k: torch.randn(4, 64, 64 if "up" in k else 32) for k in tensors_of(source)}
    stacked = {key: value for key, value in stacked.items() if ".experts." in key}
    add_tensors(source, stacked)
    wanted, older = result_of(source), source.rename(tmp_path / "older")
    add_tensors(older, {key: value.mT.contiguous() for key, value in stacked.items()})
    assert len(stacked) == 2
    assert_equal(result_of(older), wanted)


def test_files_that_the_settings_name_come_along(tmp_path, source):
    wanted = {
        "tokenization_own.py": "raise SystemExit",
        "modules.json": json.dumps([{"path": ""}, {"path": "2_Dense"}]),
        "2_Dense/config.json": "{}",
        "2_Dense/model.safetensors": "its own weights",
        "qformer_tokenizer/vocab.txt": "a",
    }
    for name, text in (
        wanted | {".env": "", "optimizer.pt": "", "checkpoint-5/a.json": ""}
    ).items():
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(text)
    out = tmp_path / "out"
    assert quantize(source, out) == 0
    written = {str(file.relative_to(out)) for file in out.rglob("*") if file.is_file()}
    assert written == {*wanted, "config.json", "generation_config.json", "model.safetensors"}
    assert {name: (out / name).read_text() for name in wanted} == wanted


@pytest.mark.parametrize("modules", ['[{"path": "../other"}]', '[{"path": "/"}]', "[3]", "{"])
def test_a_bad_list_of_modules_is_refused(tmp_path, source, capsys, modules):
    (source / "modules.json").write_text(modules)
    assert quantize(source, tmp_path / "out") == 1
    assert re.search(r"modules\.json: .*must", capsys.readouterr().err)


def test_offline_with_only_what_transformers_cached(tmp_path, source, monkeypatch):
    errors = pytest.importorskip("huggingface_hub.errors")
    if not hasattr(errors, "IncompleteSnapshotError"):
        pytest.skip("needs a huggingface_hub that knows what its cache lacks")

    def download(name, **options):
        raise errors.IncompleteSnapshotError("missing (LICENSE)", snapshot_path=str(source))

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    with pytest.warns(UserWarning, match="only the cached files are copied.*LICENSE"):
        assert quantize("some/one", tmp_path / "out") == 0
    assert_equal({k: v.float() for k, v in tensors_of(tmp_path / "out").items()}, result_of(source))
