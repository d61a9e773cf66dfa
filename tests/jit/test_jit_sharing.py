"""Processes that build into one cache. Each fake compile lasts until the test lets it end."""

import contextlib
import os
import signal
import time
from pathlib import Path

import pytest

from nvfp4_cutlass import jit
from nvfp4_cutlass.jit import cache
from tests.support.fake_compiler import fake_nvcc, start_python

# A kernel's source is its name: one letter, which is a capital if its compiler needs 6 GB.
# Like nvcc, the script leaves the work to a child.
COMPILE = """
name=$(cat out/kernel.cu)
sh -c 'echo "$0 $$" >> "$GATES/started"
  until [ -e "$GATES/$0" ] || [ -e "$GATES/all" ]; do sleep 0.02; done' "$name"
echo built > out/kernel.so
"""
BUILD = """
import os, signal
from concurrent.futures import ThreadPoolExecutor
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)
signal.signal(signal.SIGUSR1, lambda *_: os.fork() or (os.write(2, b"forked\\n"), signal.pause()))
jit.resources.cores, jit.resources.free_gigabytes = lambda: {cores}, lambda: {free}
specs = [jit.BuildSpec(n, n, "sm_80", gigabytes=6 if n.isupper() else 1) for n in {names!r}]
build = lambda: jit.ensure_built(specs)
{run}
"""


def spec(name):
    return jit.BuildSpec(name, name, "sm_80")


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def is_running(pid):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    return False


def succeeds(process):
    return process.wait(timeout=30) == 0


class Builds:
    def __init__(self, gates):
        self.gates, self.processes = gates, []

    def start(self, names, cores=1, free=100, run="build()"):
        code = BUILD.format(names=names, cores=cores, free=free, run=run)
        self.processes.append(start_python(code))
        return self.processes[-1]

    def compilers(self):
        return [line.split() for line in (self.gates / "started").read_text().splitlines()]

    def started(self):
        return "".join(sorted(name for name, _ in self.compilers()))

    def have_ended(self):
        return not any(is_running(pid) for _, pid in self.compilers())

    def wait_for(self, names):
        wait_until(lambda: self.started() == names)

    def finish(self, name):
        (self.gates / name).touch()


@pytest.fixture
def builds(tmp_path, monkeypatch):
    monkeypatch.setenv("NVFP4_CUTLASS_CACHE", str(tmp_path / "the cache"))
    monkeypatch.setenv("GATES", str(tmp_path))
    monkeypatch.delenv("MAX_JOBS", raising=False)
    fake_nvcc(tmp_path, monkeypatch, COMPILE)
    (tmp_path / "started").touch()
    builds = Builds(tmp_path)
    yield builds
    for process in builds.processes:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.communicate()


@pytest.mark.parametrize("name", ["z", "b"], ids=["unrelated", "queued"])
def test_one_kernel_does_not_wait_for_a_warmup_that_fills_the_machine(builds, name):
    warmup = builds.start("Ab", free=1)
    builds.wait_for("A")
    builds.finish(name)
    assert succeeds(builds.start(name, free=1))
    builds.finish("all")
    assert succeeds(warmup)
    assert builds.started().count(name) == 1


def test_a_library_is_published_while_the_warmup_goes_on(builds):
    warmup = builds.start("ab")
    builds.wait_for("a")
    waiter = builds.start("a")
    assert "waiting" in waiter.stderr.readline()
    builds.finish("a")
    assert succeeds(waiter)
    builds.wait_for("ab")
    assert warmup.poll() is None


def test_warmups_share_the_work_in_whatever_order_they_ask(builds):
    processes = [builds.start(names) for names in ("ABC", "ABC", "CBA")]
    builds.wait_for("ABC")
    builds.finish("all")
    assert all(map(succeeds, processes))
    assert builds.started() == "ABC"


def test_eight_processes_compile_a_key_once(builds):
    builds.finish("a")
    assert all(map(succeeds, [builds.start("a") for _ in range(8)]))
    assert builds.started() == "a"


def test_warmups_share_the_memory(builds):
    first = builds.start("AB", cores=8, free=13)
    builds.wait_for("AB")
    second = builds.start("C", cores=8, free=13)
    assert "waiting" in second.stderr.readline()
    builds.finish("all")
    assert succeeds(first) and succeeds(second)


def test_warmups_share_the_cores_but_each_has_one(builds):
    builds.start("AB", cores=2)
    builds.wait_for("AB")
    second = builds.start("CD", cores=2)
    assert any("waiting" in line for line in second.stderr)
    wait_until(lambda: builds.started() in ("ABC", "ABD"))


@pytest.mark.parametrize(
    ("names", "free", "max_jobs", "first"),
    [("aABb", 8, "", "Aab"), ("aB", 4, "", None), ("ABCD", 1, "3", "ABC")],
    ids=["small ones fill the room", "too big runs alone", "MAX_JOBS overrides"],
)
def test_which_jobs_run_together(builds, monkeypatch, names, free, max_jobs, first):
    monkeypatch.setenv("MAX_JOBS", max_jobs)
    process = builds.start(names, cores=1 if max_jobs else 8, free=free)
    if first:
        builds.wait_for(first)
    else:
        assert any("waiting" in line for line in process.stderr)
    builds.finish("all")
    assert succeeds(process) and builds.started() == "".join(sorted(names))


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_killed_build_leaves_no_compiler_key_or_claim(builds, send):
    victim = builds.start("A", free=6)
    builds.wait_for("A")
    victim.send_signal(signal.SIGUSR1)  # A forked child must not keep the build alive.
    assert "forked\n" in victim.stderr
    send(victim.pid, signal.SIGKILL)
    wait_until(builds.have_ended)
    builds.finish("A")
    assert succeeds(builds.start("A", free=6))


def test_a_stuck_build_is_not_waited_for_for_ever(builds, tmp_path, monkeypatch):
    builds.start("a")
    builds.wait_for("a")
    fake_nvcc(tmp_path / "another", monkeypatch)
    monkeypatch.setattr(cache, "STUCK_S", 0)
    assert jit.ensure_built([spec("a")])


def test_a_hangup_does_not_stop_a_build_under_nohup(builds):
    process = builds.start("a", run="signal.signal(signal.SIGHUP, signal.SIG_IGN); build()")
    builds.wait_for("a")
    os.killpg(process.pid, signal.SIGHUP)
    builds.finish("a")
    assert succeeds(process)


@pytest.mark.parametrize(
    ("send", "run"),
    [
        (os.kill, "build()"),
        (os.killpg, "build()"),
        (os.killpg, "ThreadPoolExecutor().submit(build).result()"),
    ],
    ids=["process", "group", "thread"],
)
def test_ctrl_c_stops_the_compilers_and_keeps_what_is_done(builds, send, run):
    builds.finish("a")
    warmup = builds.start("abcd", cores=2, run=run)
    builds.wait_for("abc")
    send(warmup.pid, signal.SIGINT)
    warmup.wait(timeout=30)
    wait_until(builds.have_ended)
    assert builds.started() == "abc" and cache.find(spec("a"))
    assert not list(cache.root().glob(".build-*"))
