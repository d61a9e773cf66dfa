"""The cores and memory that builds may use, on made-up machines and cgroups."""

import os

import pytest

import nvfp4_cutlass as nv
from nvfp4_cutlass.jit import resources
from nvfp4_cutlass.jit.limits import Limits

GB = 1 << 30


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Returns a writer of cgroup files for 16 cores and 100 GB, with this process in /pod/box."""
    monkeypatch.setattr(resources, "_PROC", tmp_path / "proc")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(16))

    def write(files, top="/"):
        mounts = str(tmp_path / "c groups").replace(" ", r"\040")
        files = {f"c groups/{name}": text for name, text in files.items()} | {
            "proc/meminfo": f"MemFree: 1 kB\nMemAvailable: {100 << 20} kB",
            "proc/self/cgroup": "4:memory:/pod/box\n2:cpu,cpuacct:/pod/box\n0::/pod/box",
            "proc/self/mountinfo": (
                f"1 0 0:1 {top} {mounts}/memory rw shared:1 - cgroup cgroup rw,memory\n"
                f"2 0 0:2 {top} {mounts}/cpu rw - cgroup cgroup rw,cpu,cpuacct\n"
                f"3 0 0:3 {top} {mounts}/v2 rw - cgroup2 cgroup2 rw"
            ),
        }
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return write


V2_IN_USE = {
    "v2/pod/box/memory.max": "max",
    "v2/pod/memory.max": 8 * GB,
    "v2/pod/memory.current": 7 * GB,
    "v2/pod/memory.stat": f"file {5 * GB}\nactive_file {GB}\ninactive_file {2 * GB}",
}
V1_IN_USE = {
    "memory/pod/box/memory.limit_in_bytes": 9223372036854771712,
    "memory/pod/memory.limit_in_bytes": 8 * GB,
    "memory/pod/memory.usage_in_bytes": 7 * GB,
    "memory/pod/memory.stat": f"active_file 9\ntotal_active_file {GB}\ntotal_inactive_file {GB}",
}


@pytest.mark.parametrize(
    ("files", "top", "free"),
    [
        ({}, "/", 100),
        ({"v2/pod/box/memory.max": 200 * GB}, "/", 100),
        ({"v2/pod/box/memory.max": 8 * GB, "v2/pod/box/memory.high": 5 * GB}, "/", 5),
        (V2_IN_USE, "/", 4),
        (V1_IN_USE, "/", 3),
        ({"memory/box/memory.limit_in_bytes": 2 * GB}, "/pod", 2),
        ({"memory/memory.stat": f"hierarchical_memory_limit {6 * GB}"}, "/pod/box", 6),
        ({"memory/memory.limit_in_bytes": GB}, "/another", 100),
    ],
)
def test_free_memory(machine, files, top, free):
    machine(files, top)
    assert resources.free_gigabytes() == free


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"v2/pod/box/cpu.max": "max 100000", "v2/pod/cpu.max": "250000 100000"}, 3),
        ({"v2/pod/box/cpu.max": "10000 100000"}, 1),
        ({"cpu/pod/cpu.cfs_quota_us": 200000, "cpu/pod/cpu.cfs_period_us": 100000}, 2),
        ({"cpu/pod/cpu.cfs_quota_us": -1, "cpu/pod/cpu.cfs_period_us": 100000}, 16),
    ],
)
def test_cores(machine, files, cores):
    machine(files)
    assert resources.cores() == cores


@pytest.mark.parametrize("value", ["0", "many"])
def test_a_bad_max_jobs(monkeypatch, value):
    monkeypatch.setenv("MAX_JOBS", value)
    with pytest.raises(nv.BuildError, match=f"MAX_JOBS must be .*{value}"):
        Limits.measure(1)
