"""The folder of built libraries: <root>/<label>-<key>/nvcc-<version>/.

An entry appears by one rename and never changes afterwards, so reading takes no lock.
"""

import atexit
import contextlib
import fcntl
import functools
import grp
import hashlib
import json
import os
import pwd
import shutil
import stat
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from pathlib import Path

from ..errors import BuildError, PerformanceWarning
from . import toolchain
from .spec import BuildSpec

LIBRARY = "kernel.so"
LOG = "build.log"
_MANIFEST = "manifest.json"
_FORMAT_VERSION = 1
_LOCK_PATIENCE_S = 600.0
REMEDY = "Set NVFP4_CUTLASS_CACHE to a folder with free space that only you can write to."


def root() -> Path:
    if chosen := os.environ.get("NVFP4_CUTLASS_CACHE"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "nvfp4_cutlass")


def others_can_write(path: Path) -> bool:
    if os.statvfs(path).f_flag & os.ST_RDONLY:
        return False
    status = path.stat()
    if status.st_uid not in (0, os.geteuid()) or status.st_mode & stat.S_IWOTH:
        return True
    return bool(status.st_mode & stat.S_IWGRP) and not _is_own_group(status.st_gid)


def _is_own_group(gid: int) -> bool:
    """Many systems give each user a group of one, and make new folders writable by it."""
    try:
        group, user = grp.getgrgid(gid), pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:
        return False
    return group.gr_name == user and set(group.gr_mem) <= {user}


def why_unwritable(folder: Path) -> str | None:
    """Why no build can be stored in `folder`, or None. Creates nothing."""
    if os.path.isdir(folder) and others_can_write(folder):
        return "other users can write to it"
    existing = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    if not existing.is_dir():
        return f"{existing} is not a folder"
    if not os.access(existing, os.W_OK | os.X_OK):
        return f"{existing} is read-only"
    return None


def make_folder(folder: Path) -> None:
    """The root, or a folder just inside it, closed to other users whatever the umask."""
    root().mkdir(mode=0o755, parents=True, exist_ok=True)
    folder.mkdir(mode=0o755, exist_ok=True)


_stand_ins: dict[Path, Path] = {}


def writable_root() -> Path:
    """The cache, or if that cannot be used, a folder that lasts as long as this process."""
    folder = root()
    if folder in _stand_ins:
        return _stand_ins[folder]
    reason = why_unwritable(folder)
    if reason is None:
        try:
            make_folder(folder)
            return folder
        except OSError as error:
            reason = str(error)
    warnings.warn(
        f"cannot use the kernel cache {folder}: {reason}. Every run will compile again. {REMEDY}",
        PerformanceWarning,
        stacklevel=2,
    )
    stand_in = _stand_ins[folder] = Path(tempfile.mkdtemp(prefix="nvfp4_cutlass-"))
    atexit.register(functools.partial(_remove_if_owner, stand_in, os.getpid()))
    return stand_in


def _remove_if_owner(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # a forked child inherits exit handlers
        shutil.rmtree(folder, ignore_errors=True)


def say(message: str) -> None:
    # A daemon's stderr may be gone, which is no reason to fail a build.
    with contextlib.suppress(OSError, ValueError):
        if sys.stderr:
            print(f"nvfp4_cutlass: {message}", file=sys.stderr, flush=True)


@contextlib.contextmanager
def lock(folder: Path) -> Iterator[None]:
    """Saves duplicate work and no more, so a stuck holder or a missing flock is not fatal."""
    with open(folder / ".lock", "a") as file:
        deadline, announced = time.monotonic() + _LOCK_PATIENCE_S, False
        while time.monotonic() < deadline:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if not announced:
                    say(f"waiting for another process that is writing to {folder}")
                announced = True
                time.sleep(0.1)
            except OSError:
                break
        try:
            yield
        finally:
            # Closing is not enough: a process that was forked meanwhile shares the file.
            with contextlib.suppress(OSError):
                fcntl.flock(file, fcntl.LOCK_UN)


def write_text(path: Path, text: str) -> None:
    """A reader sees the old file or the new one, never a part."""
    make_folder(path.parent)
    with tempfile.TemporaryDirectory(dir=path.parent) as work:
        Path(work, path.name).write_text(text)
        Path(work, path.name).replace(path)


def _manifest_of(library: Path) -> dict[str, int | str]:
    content = library.read_bytes()
    digest = hashlib.sha256(content).hexdigest()
    return {"version": _FORMAT_VERSION, "size": len(content), "sha256": digest}


def _is_sound(entry: Path) -> bool:
    """Loading a truncated library would kill the process with SIGBUS."""
    try:
        if any(map(others_can_write, (entry / LIBRARY, entry, entry.parent, entry.parents[1]))):
            return False
        return bool(json.loads((entry / _MANIFEST).read_bytes()) == _manifest_of(entry / LIBRARY))
    except (OSError, ValueError):
        return False


def _entry_name(nvcc: toolchain.Nvcc) -> str:
    return f"nvcc-{toolchain.dotted(nvcc.version)}"


def folder_name(spec: BuildSpec, included: dict[str, str] | None = None) -> str:
    return f"{spec.label}-{spec.key(included)}"


def find(spec: BuildSpec) -> Path | None:
    """A sound library: the present compiler's, or with no compiler, any compiler's."""
    try:
        pattern = _entry_name(toolchain.find_nvcc(spec.oldest_nvcc))
    except BuildError:
        pattern = "nvcc-*"
    name = folder_name(spec)
    for folder in filter(None, (root(), _stand_ins.get(root()))):
        if not os.path.isdir(folder / name):
            continue
        # The oldest compiler's build asks the least of the driver.
        for entry in sorted((folder / name).glob(pattern)):
            if _is_sound(entry):
                return entry / LIBRARY
    return None


def publish(built: Path, name: str, nvcc: toolchain.Nvcc) -> Path:
    """Moves a finished build folder into the cache, and returns its library."""
    (built / _MANIFEST).write_text(json.dumps(_manifest_of(built / LIBRARY)))
    entry = writable_root() / name / _entry_name(nvcc)
    entry.parent.mkdir(exist_ok=True)
    for folder in (built, entry.parent):
        folder.chmod(0o755)
    for file in built.iterdir():
        file.chmod(0o644)
    if entry.exists() and not _is_sound(entry):
        shutil.rmtree(entry, ignore_errors=True)
    try:
        built.rename(entry)
    except OSError:
        if not _is_sound(entry):  # otherwise another process was first, which is as good
            raise
    return entry / LIBRARY
