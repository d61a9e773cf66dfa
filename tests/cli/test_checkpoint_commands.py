"""The quantize and inspect commands."""

import json
import re
import shutil
import weakref

import pytest
import torch
from safetensors.torch import load_file, save_file

import nvfp4_cutlass as nv
from nvfp4_cutlass.checkpoint.files import Entry
from nvfp4_cutlass.cli import main
from tests.support.expert_models import SETTINGS
from tests.support.paths import DATA, MODELS
from tests.support.producers import Made, as_a_server_reads, logits_of, relative_error

transformers = pytest.importorskip("transformers")

IDS = torch.randint(3, 64, (600,), generator=torch.Generator().manual_seed(0))


def saved(folder, model_type="llama", **settings):
    """A float model in several shards, with a tokenizer whose words are their own ids."""
    import tokenizers

    model = Made(model_type, **SETTINGS.get(model_type, {}) | settings).model
    model.save_pretrained(folder, max_shard_size="40KB")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(i): i for i in range(64)}, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    return model


def quantize(tmp_path, *flags, device="cpu"):
    paths = (tmp_path / "in", tmp_path / "out")
    return main([str(each) for each in ("quantize", *paths, "--device", device, *flags)])


def tensors_of(folder):
    stored = {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}
    return {key: value.float() for key, value in stored.items()}


@pytest.mark.parametrize("model_type", ["llama", "gpt_neox", *SETTINGS])
def test_streaming_writes_what_the_functions_do(device, tmp_path, model_type):
    model = saved(tmp_path / "in", model_type).to(device)
    is_served = model_type != "gpt_oss"
    assert quantize(tmp_path, *["--no-servers"] * (not is_served), device=device) == 0
    nv.save_pretrained(nv.quantize_model(model), tmp_path / "whole", for_servers=is_served)
    folders = (tmp_path / "out", tmp_path / "whole")
    torch.testing.assert_close(*map(tensors_of, folders), rtol=0, atol=0)
    ours, theirs = (json.loads((folder / "config.json").read_text()) for folder in folders)
    assert ours == theirs


def test_shards_tokenizer_and_summary(tmp_path, capsys):
    model = saved(tmp_path / "in", intermediate_size=4096, num_hidden_layers=3)
    (tmp_path / "in" / "LICENSE").write_text("theirs")
    assert quantize(tmp_path, "--shard-mb", 1, "--method", "max", "--ignore", "o_proj") == 0
    out, summary = tmp_path / "out", capsys.readouterr().out
    assert len(list(out.glob("model-0000?-of-00002.safetensors"))) == 2
    assert transformers.AutoTokenizer.from_pretrained(out)("5 7").input_ids == [5, 7]
    assert (out / "LICENSE").read_text() == "theirs"
    loaded, served = nv.from_pretrained(out, device="cpu"), as_a_server_reads(out, model)
    assert relative_error(logits_of(served), logits_of(loaded)) < 1e-5
    names = [f"{n}.weight" for n, m in loaded.named_modules() if isinstance(m, nv.NVFP4Linear)]
    got, wanted = (
        torch.cat([m.get_parameter(n).flatten() for n in names]) for m in (served, model)
    )
    assert f"18 layers, {len(wanted):,} weights" in summary
    assert f"{relative_error(got.detach(), wanted):.1%} of the weights' norm" in summary
    assert main(["inspect", str(out)]) == 0
    assert re.search(rf"NVFP4, W4A16 +18 +{len(wanted):,}", capsys.readouterr().out)


def test_streaming_holds_one_set_of_layers(tmp_path, monkeypatch):
    saved(tmp_path / "in", num_hidden_layers=6)
    alive, counts, read = weakref.WeakSet(), [], Entry.read

    def counted(entry):
        tensor = read(entry)
        alive.add(tensor.untyped_storage())
        counts.append(len(alive))
        return tensor

    monkeypatch.setattr(Entry, "read", counted)
    assert quantize(tmp_path) == 0
    assert len(counts) > 42 and max(counts) == 3  # q, k and v


@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe"])
def test_calibration(tmp_path, capsys, model_type):
    model = saved(tmp_path / "in", model_type)
    (text := tmp_path / "text").write_text(" ".join(map(str, IDS.tolist())), encoding="utf-8-sig")
    assert quantize(tmp_path, "--calibration", text, "--tokens", 550, "--activations", "nvfp4") == 0
    assert "Calibration 550 tokens of text" in capsys.readouterr().out
    batches = IDS[:550].split(512)
    nv.quantize_model(model, method="search", activations="nvfp4", calibration=batches)
    nv.save_pretrained(model, tmp_path / "whole")
    ours = tensors_of(tmp_path / "out")
    assert "model.layers.0.self_attn.q_proj.input_global_scale" in ours
    torch.testing.assert_close(ours, tensors_of(tmp_path / "whole"))


def test_calibrating_a_model_with_a_short_context(tmp_path, capsys):
    saved(tmp_path / "in", "opt", max_position_embeddings=48, ffn_dim=64, word_embed_proj_dim=64)
    (text := tmp_path / "text").write_text(" ".join(map(str, IDS[:200].tolist())))
    assert quantize(tmp_path, "--calibration", text) == 0
    assert "200 tokens of text; sequences: 5" in capsys.readouterr().out


@pytest.mark.parametrize(("words", "message"), [("5", "it gives 1,"), ("5 " * 600, "repeats")])
def test_too_little_calibration_writes_nothing(tmp_path, capsys, words, message):
    saved(tmp_path / "in")
    (text := tmp_path / "text").write_text(words)
    assert quantize(tmp_path, "--calibration", text, "--activations", "nvfp4") == 1
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("flags", "tensors", "settings", "message"),
    [
        (["--activations", "nvfp4"], {}, {}, "needs --calibration"),
        (["--calibration", "absent"], {}, {}, "No such file"),
        (["--calibration", "in/model.safetensors"], {}, {}, "is a file of tensors"),
        (["--calibration", __file__], {}, {}, "needs its tokenizer"),
        (["--calibration", __file__, "--tokens", 127], {}, {}, "--tokens must be from 128"),
        (["--ignore", "mpl"], {}, {}, r"no module matches \['mpl'\]"),
        (["--device", "cuda:99"], {}, {}, "--device must be"),
        ([], {}, {"intermediate_size": 100}, "multiple of 16.*--ignore model.layers.0.mlp.down"),
        ([], {}, {"vocab_size": 80}, "contradict config.json"),
        ([], {}, {"quantization_config": {"quant_algo": "NVFP4"}}, "quantized already"),
        ([], {"model.norm.weight": None}, {}, "lacks tensors"),
        ([], {"model.layers.0.mlp.down_proj.weight": torch.ones(64, 96) / 0}, {}, "down_proj.*NaN"),
    ],
)
def test_a_refusal_writes_nothing(tmp_path, monkeypatch, capsys, flags, tensors, settings, message):
    source = Made("llama")
    source.tensors = {k: v for k, v in (source.tensors | tensors).items() if v is not None}
    source.config |= {"quantization_config": None} | settings
    source.write(tmp_path / "in")
    monkeypatch.chdir(tmp_path)
    assert quantize(tmp_path, *flags) == 1
    assert re.search(message, capsys.readouterr().err)
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


def test_a_model_is_replaced_only_on_request_and_never_by_itself(tmp_path, capsys):
    saved(tmp_path / "in")
    assert quantize(tmp_path) == 0
    assert quantize(tmp_path) == 1 and "--overwrite" in capsys.readouterr().err
    assert quantize(tmp_path, "--overwrite") == 0
    assert main(["quantize", str(tmp_path / "in"), f"{tmp_path}/out/../in", "--overwrite"]) == 1
    assert "the model's own folder" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("path", "lines"),
    [
        (
            "models/llama-ct-mixed",
            ["NVFP4, W4A4 +6 +270,336", "FP8, W8A8 +8 ", "a LlamaForCausalLM"],
        ),
        ("models/gptoss-mxfp4", ["MXFP4 experts, W4A16 +4 +589,824"]),
        ("layers/comfy_kitchen.safetensors", ["load_layers reads"]),
    ],
)
def test_inspect_reads_no_tensor(monkeypatch, capsys, path, lines):
    monkeypatch.delattr(Entry, "read")
    assert main(["inspect", str(DATA / path)]) == 0
    output = capsys.readouterr().out
    assert all(re.search(line, output) for line in lines)


def test_inspect_gives_the_reasons_for_a_refusal(tmp_path, capsys):
    folder = shutil.copytree(MODELS / "llama-ct-nvfp4", tmp_path / "broken")
    tensors = load_file(folder / "model.safetensors")
    del tensors["model.norm.weight"]
    save_file(tensors, folder / "model.safetensors")
    saved(tmp_path / "floats")
    for name, reason in (("broken", "lacks tensors"), ("floats", "nvfp4-cutlass quantize")):
        assert main(["inspect", str(tmp_path / name)]) == 1
        assert reason in capsys.readouterr().out
