"""A cache in a bad state is repaired, or the error names what is wrong with it."""

import hashlib
import os
import re
import shutil

import pytest

import nvfp4_cutlass as nv
from nvfp4_cutlass import jit
from nvfp4_cutlass.errors import NoCompilerError
from nvfp4_cutlass.jit import cache
from tests.support.fake_compiler import fake_nvcc, hide_nvcc, stderr_as_a_user

pytestmark = pytest.mark.filterwarnings("error::nvfp4_cutlass.PerformanceWarning")
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")

SPEC = jit.BuildSpec("probe", "good", "sm_80", gigabytes=6)
KEY = cache.folder_name(SPEC)
ENTRY = f"{KEY}/nvcc-13.0.1"
LIBRARY = f"{ENTRY}/kernel.so"
DIGEST = hashlib.sha256(b"good\n").hexdigest()
MANIFEST_1 = f'{{"version": 1, "size": 5, "sha256": "{DIGEST}"}}'
OBSTACLES = ["file", "folder", "pipe", "dangling link", "link to a file", "link to a folder"]


@pytest.fixture
def root(tmp_path, monkeypatch):
    """Returns a cache that holds one entry, as the first release wrote it."""
    monkeypatch.setenv("NVFP4_CUTLASS_CACHE", str(tmp_path / "the cache"))
    fake_nvcc(tmp_path, monkeypatch, "grep good out/kernel.cu > out/kernel.so")
    (cache.root() / ENTRY).mkdir(mode=0o755, parents=True)
    (cache.root() / LIBRARY).write_text("good\n")
    (cache.root() / ENTRY / "manifest.json").write_text(MANIFEST_1)
    return cache.root()


@pytest.fixture(params=OBSTACLES)
def obstruct(request, root, tmp_path):
    """Yields a function that blocks a path, and checks afterwards that nothing else was harmed."""
    outside = tmp_path / "outside"
    precious = [outside / "nvcc-13.0.1" / "mine", outside / ".lock" / "mine", root / "my" / "notes"]
    for file in precious:
        file.parent.mkdir(parents=True)
        file.write_text("precious")
    before = sorted(outside.rglob("*"))

    def put(path):
        shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
        if request.param == "file":
            path.write_text("junk")
        elif request.param == "folder":
            path.mkdir()
            (path / "link").symlink_to(outside)
        elif request.param == "pipe":
            os.mkfifo(path)
        else:
            targets = {"link to a file": precious[0], "link to a folder": outside}
            path.symlink_to(targets.get(request.param, outside / "nothing"))

    yield put
    assert sorted(outside.rglob("*")) == before
    assert all(file.read_text() == "precious" for file in precious)


@pytest.mark.parametrize(
    ("name", "content"),
    [("kernel.so", b"go"), ("kernel.so", b"evil\n"), ("manifest.json", b"\xff")],
)
def test_a_damaged_entry_is_rebuilt(root, name, content):
    assert cache.find(SPEC) == root / LIBRARY
    (root / ENTRY / name).write_bytes(content)
    assert cache.find(SPEC) is None
    assert jit.ensure_built([SPEC])[0].read_text() == "good\n"


@pytest.mark.parametrize("name", [LIBRARY, f"{ENTRY}/manifest.json"])
def test_what_stands_in_a_files_place_is_not_loaded(root, obstruct, name):
    obstruct(root / name)
    assert cache.find(SPEC) is None


@pytest.mark.parametrize("name", [KEY, ENTRY, f"{KEY}/.lock"])
def test_what_stands_in_an_entrys_place_is_replaced(root, obstruct, name):
    (root / LIBRARY).unlink()
    obstruct(root / name)
    assert jit.ensure_built([SPEC]) == [root / LIBRARY] == [cache.find(SPEC)]


def test_what_stands_in_the_logs_place_does_not_hide_a_compile_error(root, obstruct):
    obstruct(root / "bad-sm_80.failed.log")
    with pytest.raises(nv.BuildError, match="bad-sm_80 failed to compile"):
        jit.ensure_built([jit.BuildSpec("bad", "", "sm_80")])


@pytest.mark.parametrize("obstruct", ["file", "dangling link"], indirect=True)
def test_the_folder_of_tables_is_repaired(root, obstruct):
    obstruct(root / "tuning")
    cache.write_text(root / "tuning" / "table", "text")
    assert (root / "tuning" / "table").read_text() == "text"


@pytest.mark.parametrize("obstruct", ["link to a folder"], indirect=True)
def test_nothing_is_deleted_through_a_linked_folder_of_tables(root, obstruct):
    obstruct(root / "tuning")
    with pytest.raises(IsADirectoryError), cache.lock(root / "tuning"):
        pass


@pytest.mark.parametrize("then", ["exit 1", "true"])
def test_the_cache_is_deleted_during_a_build(root, tmp_path, monkeypatch, then):
    once = f"mkdir '{tmp_path}/once' && rm -r '{root}' && {then} || cp out/kernel.cu out/kernel.so"
    fake_nvcc(tmp_path, monkeypatch, once)
    specs = [jit.BuildSpec(name, name, "sm_80", gigabytes=2) for name in "abc"]
    assert [library.read_text() for library in jit.ensure_built(specs)] == ["a", "b", "c"]


def test_a_cache_that_is_deleted_again_and_again(root, tmp_path, monkeypatch):
    fake_nvcc(tmp_path, monkeypatch, f"rm -r '{root}'; exit 1", "13.0.2")
    with pytest.raises(nv.BuildError, match=r"in 3 attempts.*deleting .*the cache"):
        jit.ensure_built([SPEC])


@needs_root
def test_a_key_folder_of_another_user_is_left_alone(root):
    os.chown(root / KEY, 4321, -1)
    with pytest.warns(nv.PerformanceWarning, match=f"{KEY} belongs to .*4321"):
        (library,) = jit.ensure_built([SPEC])
    assert root not in library.parents and (root / LIBRARY).exists()


def refusal(monkeypatch):
    hide_nvcc(monkeypatch)
    with pytest.raises(NoCompilerError) as failure:
        jit.ensure_built([SPEC])
    return str(failure.value)


@pytest.mark.parametrize("name", ["", KEY, ENTRY, LIBRARY])
def test_without_nvcc_the_error_names_the_mode(root, monkeypatch, name):
    (root / name).chmod(0o777)
    message = refusal(monkeypatch)
    assert f"{root / name} (mode 777)" in message and f"chmod -R go-w '{root}/'" in message


@needs_root
@pytest.mark.parametrize("name", ["", LIBRARY])
def test_without_nvcc_the_error_names_the_owner(root, monkeypatch, name):
    os.chown(root / name, 4321, -1)
    assert re.search(
        f"{re.escape(str(root / name))} belongs to .*4321.*chown", refusal(monkeypatch)
    )


def test_without_nvcc_the_error_names_the_damage(root, monkeypatch):
    (root / LIBRARY).write_text("")
    assert f"{root / ENTRY} is damaged" in refusal(monkeypatch)


def test_the_mode_is_not_blamed_for_a_library_that_is_not_there(root, monkeypatch):
    shutil.rmtree(root / ENTRY)
    root.chmod(0o777)
    assert "no working nvcc" in refusal(monkeypatch)


@pytest.mark.parametrize("name", ["", LIBRARY])
def test_without_nvcc_the_error_names_what_cannot_be_read(root, name):
    code = "jit.toolchain._probe_nvcc = lambda path: None\n"
    (root / name).chmod(0)
    said = stderr_as_a_user(code + "jit.ensure_built([jit.BuildSpec('probe', 'good', 'sm_80')])")
    (root / name).chmod(0o755)
    assert re.search(f"NoCompilerError: .*cannot read {re.escape(str(root / name))},.*mode 0", said)
