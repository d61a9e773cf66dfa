"""A save leaves one whole model in its folder, and loses nothing that was there."""

import itertools
import json
import multiprocessing
import os
import resource
import shutil
import threading
from pathlib import Path

import pytest

transformers = pytest.importorskip("transformers")

import nvfp4_cutlass as nv  # noqa: E402
from nvfp4_cutlass.checkpoint.destination import Destination  # noqa: E402
from tests.support.exports import contents, quantize  # noqa: E402
from tests.support.producers import Made, logits_of, relative_error  # noqa: E402

OLD = {"config.json": "old", "model.safetensors": "old", "notes": "mine"}
NEW = {
    "config.json": "new",
    "model-1-of-1.safetensors": "new",
    "model.safetensors.index.json": "new",
}


def llama(**settings):
    return nv.quantize_model(Made("llama", **settings).model, method="max")


def fill(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def visible(folder):
    return {p.name: p.read_text() for p in folder.iterdir() if not p.name.startswith(".")}


def replace(folder, files=NEW):
    with Destination(folder, overwrite=True).staged() as new:
        fill(new, files)


def is_killed_at_rename(number, work):
    def run():
        rename, count = Path.rename, itertools.count()
        Path.rename = lambda *paths: (rename(*paths), next(count) == number and os._exit(9))
        work()

    child = multiprocessing.get_context("fork").Process(target=run)
    child.start()
    child.join()
    assert child.exitcode in (0, 9)
    return child.exitcode == 9


@pytest.fixture
def source(tmp_path):
    Made("llama").model.save_pretrained(tmp_path / "in")
    return fill(tmp_path / "in", {"tokenizer.json": "new", "LICENSE": "new"})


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
    again = nv.from_pretrained(tmp_path, device="cpu")
    assert relative_error(logits_of(again), logits_of(other)) < 1e-5


def test_another_model_s_tokenizer_is_never_left_beside_a_model(tmp_path):
    nv.save_pretrained(llama(vocab_size=80), tmp_path)
    before = contents(fill(tmp_path, {"chat_template.jinja": "old"}))
    with pytest.raises(FileExistsError, match=r"another model, whose chat_template\.jinja"):
        nv.save_pretrained(llama(), tmp_path, overwrite=True)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("name", "message"),
    [("adapter_config.json", "adapter"), ("consolidated.safetensors", "server")],
)
def test_files_that_would_join_the_model_are_refused_and_never_deleted(
    tmp_path, source, capsys, name, message
):
    out = fill(tmp_path / "out", {name: "mine"})
    with pytest.raises(FileExistsError, match=message):
        nv.save_pretrained(llama(), out, overwrite=True)
    assert quantize(source, out, "--overwrite") == 1 and message in capsys.readouterr().err
    assert visible(out) == {name: "mine"}


def test_a_merged_model_beside_its_adapter_is_not_loaded(tmp_path):
    peft = pytest.importorskip("peft")
    tuned = peft.get_peft_model(llama(), peft.LoraConfig(target_modules=["q_proj"]))
    tuned.save_pretrained(tmp_path)
    nv.merge_adapters(tuned).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="merged adapters, beside an adapter"):
        nv.from_pretrained(tmp_path, device="cpu")


@pytest.mark.parametrize(
    "name", ["tokenizer.json", "added_tokens.json", "additional_chat_templates/a.jinja", "LICENSE"]
)
def test_the_command_never_keeps_another_model_s_files(tmp_path, source, capsys, name):
    out = fill(tmp_path / "out", {name: "old", "notes.md": "mine"})
    assert quantize(source, out) == 1 and Path(name).parts[0] in capsys.readouterr().err
    assert quantize(source, out, "--overwrite") == 0
    assert b"old" not in contents(out).values() and (out / "notes.md").read_text() == "mine"


def test_the_command_accepts_the_model_s_own_tokenizer(tmp_path, source):
    assert quantize(source, fill(tmp_path / "out", {"tokenizer.json": "new"})) == 0


@pytest.mark.parametrize("way", ["links", "links to links", "a subfolder"])
def test_the_command_never_destroys_its_source(tmp_path, source, capsys, way):
    out = tmp_path / "out"
    if way == "a subfolder":
        source = shutil.copytree(source, out / "tokenizer.json")
    else:
        out.mkdir()
        (links := tmp_path / "links").mkdir()
        for file in source.iterdir():
            (shutil.copy if way == "links" else os.symlink)(file, out / file.name)
            (links / file.name).symlink_to(Path("../out") / file.name)
        source = links
    before = contents(out)
    assert quantize(source, out, "--overwrite") == 1 and "would destroy" in capsys.readouterr().err
    assert contents(out) == before


def test_a_save_never_replaces_the_floats_that_it_was_made_from(source):
    model, before = transformers.AutoModelForCausalLM.from_pretrained(source), contents(source)
    with pytest.raises(ValueError, match=r"would destroy \S+model\.safetensors"):
        nv.save_pretrained(nv.quantize_model(model, method="max"), source, overwrite=True)
    assert contents(source) == before


def test_shards_that_the_old_index_names_leave_with_it(tmp_path):
    index = json.dumps({"weight_map": {"key": "head.safetensors"}})
    replace(fill(tmp_path, {"model.safetensors.index.json": index, "head.safetensors": "old"}))
    assert visible(tmp_path) == NEW


def test_a_full_disk_is_a_message(tmp_path, source, capsys):
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, usual[1]))
    try:
        status = quantize(source, tmp_path / "deep" / "out")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert status == 1 and "cannot write a shard" in capsys.readouterr().err
    assert not (tmp_path / "deep").exists()


@pytest.mark.parametrize(("step", "successes"), [("fsync", 0), *(("rename", n) for n in range(6))])
def test_a_save_that_fails_changes_nothing(tmp_path, monkeypatch, step, successes):
    owner = os if step == "fsync" else Path
    before, usual, count = contents(fill(tmp_path, OLD)), getattr(owner, step), itertools.count()

    def fail_once(*args):
        if next(count) == successes:
            raise OSError("disk full")
        return usual(*args)

    monkeypatch.setattr(owner, step, fail_once)
    with pytest.raises(OSError, match="disk full"):
        replace(tmp_path)
    assert contents(tmp_path) == before


def test_no_kill_of_a_save_or_of_its_recovery_costs_the_old_model(tmp_path):
    for first, second in itertools.product(range(6), (0, 2)):
        folder = fill(tmp_path / f"{first} {second}", OLD)
        assert is_killed_at_rename(first, lambda folder=folder: replace(folder))
        left = visible(folder)
        if "config.json" in left and {"model.safetensors", "model.safetensors.index.json"} & {
            *left
        }:
            assert left in (OLD, NEW | {"notes": "mine"})
        is_killed_at_rename(second, lambda folder=folder: Destination(folder, overwrite=True))
        with pytest.raises(FileExistsError):
            Destination(folder, overwrite=False)
        assert visible(folder) == OLD
        replace(folder)
        assert sorted(os.listdir(folder)) == sorted([*NEW, "notes"])


def test_recovery_keeps_a_model_that_was_put_there_since(tmp_path):
    assert is_killed_at_rename(2, lambda: replace(fill(tmp_path, OLD)))
    fill(tmp_path, {"model.safetensors": "later"})
    with pytest.raises(FileExistsError, match="interrupted"):
        replace(tmp_path)
    assert {file.read_text() for file in tmp_path.rglob("model.safetensors")} == {"old", "later"}


def test_saves_to_one_folder_take_turns(tmp_path):
    later = threading.Thread(target=replace, args=(tmp_path,))
    with Destination(tmp_path, overwrite=True).staged() as new:
        later.start()
        later.join(0.1)
        fill(new, OLD)
    later.join()
    assert visible(tmp_path) == NEW | {"notes": "mine"}
