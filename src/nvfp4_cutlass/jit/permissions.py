"""Checks that a path's owner and mode let us trust it and read it, and gives a remedy if not."""

import grp
import os
import pwd
import shlex
import stat
from pathlib import Path
from typing import NamedTuple


class Objection(NamedTuple):
    cause: str
    remedy: str


def exposure(path: Path, cache: Path) -> Objection | None:
    """Returns the way in which other users could change `path`, in `cache`, or None."""
    if os.statvfs(path).f_flag & os.ST_RDONLY:
        return None
    status, quoted = path.stat(), shlex.quote(f"{cache}/")
    if status.st_uid not in (0, os.geteuid()):
        return Objection(
            f"{path} belongs to {_user(status.st_uid)}, not to you or root",
            f"If you trust it, copy the cache and set NVFP4_CUTLASS_CACHE, mount it read-only, or "
            f"run `chown -R root {quoted}`.",
        )
    shared_with_group = status.st_mode & stat.S_IWGRP and not _is_own_group(status.st_gid)
    if status.st_mode & stat.S_IWOTH or shared_with_group:
        return Objection(
            f"other users can write to {path} (mode {stat.S_IMODE(status.st_mode):o})",
            f"If you trust it, run `chmod -R go-w {quoted}`, or mount it read-only.",
        )
    return None


def denial(path: Path) -> Objection | None:
    """Returns what keeps this process from reading `path`, or None."""
    for step in (*reversed(path.parents), path):
        if os.path.exists(step) and not os.access(step, os.X_OK if step.is_dir() else os.R_OK):
            status = step.stat()
            return Objection(
                f"you cannot read {step}, which belongs to {_user(status.st_uid)} and has mode "
                f"{stat.S_IMODE(status.st_mode):o}",
                "Have its owner make it readable, or set NVFP4_CUTLASS_CACHE to your own copy.",
            )
    return None


def _user(uid: int) -> str:
    try:
        return f"{pwd.getpwuid(uid).pw_name} (uid {uid})"
    except KeyError:
        return f"uid {uid}"


def _is_own_group(gid: int) -> bool:
    """Tells whether this user is the group's only member, as many systems arrange by default."""
    try:
        group, user = grp.getgrgid(gid), pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:
        return False
    return group.gr_name == user and set(group.gr_mem) <= {user}
