"""The loader, on tiny libraries that need no GPU."""

import dataclasses
import fcntl
import io
import multiprocessing
import os
import re
import shutil
import signal
import struct
import subprocess
import sys
import time
from pathlib import Path

import pytest

import nvfp4_cutlass as nv
from nvfp4_cutlass import jit
from nvfp4_cutlass.jit import cache, toolchain
from nvfp4_cutlass.jit.job import Job

pytestmark = pytest.mark.nvcc

# Its "launch" fails with a message, which shows which source was built.
SOURCE = """
#include "outer.h"
#define API extern "C" __attribute__((visibility("default")))
API const char* nvfp4_launch(const int* fail) { return *fail ? MESSAGE : nullptr; }
"""


@pytest.fixture
def root(tmp_path, monkeypatch):
    folder = tmp_path / "a cache, with $paces"
    monkeypatch.setenv("NVFP4_CUTLASS_CACHE", str(folder))
    return folder


@pytest.fixture
def spec(tmp_path, root):
    headers = tmp_path / "my headers"
    headers.mkdir()
    (headers / "outer.h").write_text('#include "inner.h"\n')
    (headers / "inner.h").write_text('#define MESSAGE "first"\n')
    return jit.BuildSpec("probe", SOURCE, "sm_80", headers=headers)


def message_of(spec):
    entry = jit.load.__wrapped__(spec)
    assert entry(struct.pack("i", 0)) is None
    return entry(struct.pack("i", 1)).decode()


def hide_nvcc(monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CUDA_HOME", raising=False)
    monkeypatch.setattr(toolchain, "_package_dirs", lambda name: [])


def fake_nvcc(folder, monkeypatch, body, version="13.0.1"):
    script = folder / "toolkit" / "bin" / "nvcc"
    script.parent.mkdir(parents=True)
    script.write_text(
        f'#!/bin/sh\ncase "$1" in --version) echo V{version};; --dryrun) ;; *) {body};; esac\n'
    )
    script.chmod(0o755)
    monkeypatch.setenv("CUDA_HOME", str(script.parents[1]))


def start_python(code, launcher=()):
    imports = (
        "import pathlib, sys, types\n"
        # Skips the package's __init__, and with it the seconds that importing torch takes.
        "package = sys.modules['nvfp4_cutlass'] = types.ModuleType('nvfp4_cutlass')\n"
        f"package.__path__ = {list(nv.__path__)!r}\n"
        "from nvfp4_cutlass import jit\n"
    )
    return subprocess.Popen(
        [*launcher, sys.executable, "-c", imports + code],
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def start_loader(spec, launcher=()):
    code = (
        f"headers = pathlib.Path({str(spec.headers)!r})\n"
        f"jit.load(jit.BuildSpec('probe', {SOURCE!r}, 'sm_80', headers=headers))(bytes(4))\n"
        "assert 'torch' not in sys.modules"
    )
    return start_python(code, launcher)


def as_a_user():
    """A launcher under which file modes bind even root."""
    if os.geteuid() != 0:
        return []
    launcher = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"]
    if not shutil.which("setpriv") or subprocess.call([*launcher, "true"]):
        pytest.skip("root needs setpriv to be bound by file modes")
    return launcher


@pytest.fixture
def load_as_a_user():
    """Loads in a process that file modes bind, even under root. Gives what it said."""
    launcher = as_a_user()

    def load(spec):
        process = start_loader(spec, launcher)
        said = process.communicate(timeout=300)[1]
        assert process.returncode == 0, said
        return said

    return load


def test_builds_once_and_again_when_a_header_changes(spec, capsys):
    assert message_of(spec) == "first"
    assert capsys.readouterr().err.count("compiling probe-sm_80") == 1
    assert message_of(spec) == "first"
    assert capsys.readouterr().err == ""
    (spec.headers / "inner.h").write_text('#define MESSAGE "second"\n')
    assert message_of(spec) == "second"


def test_a_header_edited_during_a_build_leaves_nothing_stale(spec, monkeypatch):
    start = Job.start

    def edit_then_start(job):
        (spec.headers / "inner.h").write_text('#define MESSAGE "second"\n')
        start(job)

    monkeypatch.setattr(Job, "start", edit_then_start)
    assert [message_of(spec), message_of(spec)] == ["first", "second"]


def test_the_key_depends_on_content_alone(spec, tmp_path):
    moved = Path(shutil.copytree(spec.headers, tmp_path / "moved"))
    (moved / "unrelated.h").write_text("")
    os.utime(moved / "inner.h", (0, 0))
    assert dataclasses.replace(spec, headers=moved).key() == spec.key()
    changes = [{"target": "sm_89"}, {"source": SOURCE + " "}, {"uses_cutlass": True}, {}]
    assert len({dataclasses.replace(spec, **change).key() for change in changes}) == len(changes)


def test_keys_are_those_of_earlier_releases(spec, monkeypatch):
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    assert cache.folder_name(spec) == "probe-sm_80-43800db95f2c23e4"


@pytest.mark.parametrize("damage", ["truncate", "flip", "manifest", "delete"])
def test_a_damaged_entry_is_rebuilt(spec, damage):
    (library,) = jit.ensure_built([spec])
    content = library.read_bytes()
    if damage == "truncate":
        library.write_bytes(content[:1000])
    elif damage == "flip":
        library.write_bytes(content.replace(b"first", b"wrong"))
    elif damage == "manifest":
        library.with_name("manifest.json").write_bytes(b"\xff{")
    else:
        library.unlink()
    assert message_of(spec) == "first"


def test_a_moved_cache_loads_without_a_compiler(spec, root, tmp_path, monkeypatch):
    jit.ensure_built([spec])
    monkeypatch.setenv("NVFP4_CUTLASS_CACHE", str(root.rename(tmp_path / "elsewhere")))
    hide_nvcc(monkeypatch)
    assert message_of(spec) == "first"


def test_no_compiler(spec, root, monkeypatch):
    hide_nvcc(monkeypatch)
    with pytest.raises(nv.BuildError, match=r"no working nvcc.*nvcc extra"):
        jit.ensure_built([spec])
    assert not root.exists()


def test_a_compiler_too_old_for_the_target(spec, tmp_path, monkeypatch):
    hide_nvcc(monkeypatch)
    fake_nvcc(tmp_path, monkeypatch, "exit 1", version="12.4.131")
    with pytest.raises(nv.BuildError, match=r"is version 12\.4\.131, .* needs 12\.9 or later"):
        jit.ensure_built([dataclasses.replace(spec, target="sm_100f")])


def test_no_host_compiler(spec, tmp_path, monkeypatch):
    monkeypatch.setenv("NVCC_CCBIN", str(tmp_path / "g++"))
    with pytest.raises(nv.BuildError, match=r"needs a g\+\+.*install"):
        jit.ensure_built([spec])


def test_a_build_needs_no_stderr(spec, monkeypatch):
    with open("/dev/full", "wb", buffering=0) as full, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", io.TextIOWrapper(full, write_through=True))
        assert message_of(spec) == "first"


def test_a_compile_error_is_quoted_and_other_builds_are_kept(spec, root):
    broken = dataclasses.replace(spec, name="broken", source="int x = undeclared;")
    with pytest.raises(nv.BuildError, match=r"broken-sm_80 failed .*undeclared") as failure:
        jit.ensure_built([broken, spec])
    (log,) = root.glob("*.log")
    assert str(log) in str(failure.value) and "undeclared" in log.read_text()
    assert cache.find(spec) is not None


@pytest.mark.parametrize("cause", ["No space left on device", "Disk quota exceeded"])
def test_a_compiler_that_cannot_write_names_the_remedy(spec, tmp_path, monkeypatch, cause):
    fake_nvcc(tmp_path, monkeypatch, f"echo 'ld: final link failed: {cause}'; exit 1")
    with pytest.raises(nv.BuildError, match=f"{cause}.*NVFP4_CUTLASS_CACHE"):
        jit.ensure_built([spec])


@pytest.mark.parametrize("size", ["4k", "200k"])
def test_a_disk_too_full_even_for_the_log(spec, root, size):
    root.mkdir()
    mount = f'mount -t tmpfs -o size={size},mode=755 tmpfs "$0" && exec "$@"'
    on_a_small_disk = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, root]
    if not shutil.which("unshare") or subprocess.call([*on_a_small_disk, "true"]):
        pytest.skip("needs a mount namespace")
    said = start_loader(spec, on_a_small_disk).communicate(timeout=300)[1]
    assert re.search("BuildError: .*No space left.*Set NVFP4_CUTLASS_CACHE", said)


def test_eight_processes_after_a_killed_build(spec, tmp_path, monkeypatch):
    started = tmp_path / "started"
    with monkeypatch.context() as patch:
        fake_nvcc(tmp_path, patch, f"echo half > out/kernel.so; touch '{started}'; sleep 5")
        victim = start_loader(spec)
    deadline = time.monotonic() + 60
    while not started.exists() and time.monotonic() < deadline:
        time.sleep(0.05)
    os.killpg(victim.pid, signal.SIGKILL)
    victim.communicate()
    assert started.exists()

    processes = [start_loader(spec) for _ in range(8)]
    errors = [process.communicate(timeout=300)[1] for process in processes]
    assert [process.returncode for process in processes] == [0] * 8, errors
    assert sum("compiling" in text for text in errors) == 1


def test_a_cache_that_cannot_be_made_still_gives_a_result(spec, root):
    root.write_text("a file is in the way")
    with pytest.warns(nv.PerformanceWarning, match="is not a folder.*NVFP4_CUTLASS_CACHE"):
        assert message_of(spec) == "first"


def test_a_read_only_cache_serves_what_it_holds_and_warns_of_the_rest(spec, root, load_as_a_user):
    jit.ensure_built([spec])
    subprocess.run(["chmod", "-R", "a-w", root], check=True)
    assert load_as_a_user(spec) == ""
    (spec.headers / "inner.h").write_text('#define MESSAGE "second"\n')
    assert re.search("is read-only.*Set NVFP4_CUTLASS_CACHE", load_as_a_user(spec))


def test_a_read_only_home_still_gives_a_result(spec, tmp_path, monkeypatch, load_as_a_user):
    home = tmp_path / "my home"
    home.mkdir(mode=0o555)
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.delenv("NVFP4_CUTLASS_CACHE")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    assert re.search("my home is read-only.*Set NVFP4_CUTLASS_CACHE", load_as_a_user(spec))


def test_a_process_forked_during_a_build_does_not_keep_the_lock(tmp_path):
    worker = multiprocessing.get_context("fork").Process(target=signal.pause)
    with (tmp_path / ".lock").open("a") as rival:
        with cache.lock(tmp_path):
            with pytest.raises(BlockingIOError):
                fcntl.flock(rival, fcntl.LOCK_EX | fcntl.LOCK_NB)
            worker.start()
        try:
            fcntl.flock(rival, fcntl.LOCK_EX | fcntl.LOCK_NB)
        finally:
            worker.kill()


def test_nothing_is_loaded_from_a_folder_that_others_can_write_to(spec, root):
    (exposed,) = jit.ensure_built([spec])
    root.chmod(0o777)
    with pytest.warns(nv.PerformanceWarning, match="other users can write"):
        (private,) = jit.ensure_built([spec])
    assert root in exposed.parents and root not in private.parents


def test_cutlass_dir_overrides_the_wheel(tmp_path, monkeypatch):
    monkeypatch.setenv("CUTLASS_DIR", str(tmp_path))
    with pytest.raises(nv.BuildError, match="holds no CUTLASS"):
        toolchain.find_cutlass()
    header = tmp_path / "include" / "cutlass" / "version.h"
    header.parent.mkdir(parents=True)
    header.write_text("#define CUTLASS_MAJOR 4\n#define CUTLASS_MINOR 7\n#define CUTLASS_PATCH 1\n")
    assert toolchain.find_cutlass() == toolchain.Cutlass(tmp_path, (4, 7, 1))
    header.write_text(header.read_text().replace("MAJOR 4", "MAJOR 3"))
    with pytest.raises(nv.BuildError, match=r"holds CUTLASS 3\.7\.1"):
        toolchain.find_cutlass()


def test_importing_writes_nothing_and_does_not_start_cuda(root):
    code = "import nvfp4_cutlass, torch; assert not torch.cuda.is_initialized()"
    subprocess.run([sys.executable, "-c", code], check=True)
    assert not root.exists()
