"""Measures the cores and memory that this process may use, within its cgroups' limits."""

import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

_PROC = Path("/proc")


def cores() -> int:
    counts = [len(os.sched_getaffinity(0))]
    for group in _cgroups("cpu"):
        version_1 = _read(group / "cpu.cfs_quota_us") + _read(group / "cpu.cfs_period_us")
        if quota := re.match(r"(\d+)\s+(\d+)", _read(group / "cpu.max") or version_1):
            counts.append(math.ceil(int(quota[1]) / int(quota[2])))
    return min(counts)


def free_gigabytes() -> float:
    free = [kilobytes << 10 for kilobytes in _fields(_read(_PROC / "meminfo"), "MemAvailable:")]
    for group in _cgroups("memory"):
        stat = _read(group / "memory.stat")
        # Version 1 also tells the limit of ancestors that a container cannot see.
        limits = _fields(stat, "hierarchical_memory_limit")
        limits += _numbers(group, "memory.max", "memory.high", "memory.limit_in_bytes")
        used = sum(_numbers(group, "memory.current", "memory.usage_in_bytes"))
        # The fields `file` and `cache` would include shared memory, which cannot be reclaimed.
        page_cache = _fields(stat, "total_(?:in)?active_file") or _fields(
            stat, "(?:in)?active_file"
        )
        free += [limit - used + sum(page_cache) for limit in limits]
    return min(free, default=0) / (1 << 30)


def _cgroups(controller: str) -> Iterator[Path]:
    """Yields the folders of this process's group and its ancestors, in cgroup versions 1 and 2."""
    memberships = re.findall(r"^\d+:([^:]*):(.*)$", _read(_PROC / "self/cgroup"), re.MULTILINE)
    groups = {name: Path(path) for names, path in memberships for name in names.split(",")}
    mount = r"^\S+ \S+ \S+ (\S+) (\S+) .* - (cgroup2?) \S+ (\S+)$"
    for top, point, kind, options in re.findall(mount, _read(_PROC / "self/mountinfo"), re.M):
        if kind == "cgroup" and controller not in options.split(","):
            continue
        group = groups.get(controller if kind == "cgroup" else "")
        # A container's mount shows only the part of the tree below `top`.
        if group and group.is_relative_to(_unescape(top)):
            inner = group.relative_to(_unescape(top))
            yield from (_unescape(point) / path for path in (inner, *inner.parents))


def _unescape(path: str) -> Path:
    return Path(re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), path))


def _fields(text: str, name: str) -> list[int]:
    return [int(value) for value in re.findall(rf"^{name}\s+(\d+)", text, re.MULTILINE)]


def _numbers(group: Path, *names: str) -> list[int]:
    return [int(text) for name in names if (text := _read(group / name).strip()).isdecimal()]


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
