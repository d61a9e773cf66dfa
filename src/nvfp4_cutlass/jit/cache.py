"""Keeps each built library in an entry: the folder <root>/<label>-<key>/nvcc-<version>/.

An entry appears by one rename and never changes afterwards, so reading takes no lock.
"""

import atexit
import contextlib
import errno
import glob
import hashlib
import json
import os
import re
import shutil
import stat
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock

from ..errors import BuildError, PerformanceWarning
from . import permissions, toolchain
from .permissions import Objection
from .spec import BuildSpec

LIBRARY = "kernel.so"
LOG = "build.log"
LOCK = ".lock"
# A lock only saves duplicate work, so a holder that is stuck is ignored after this long.
STUCK_S = 600.0
POLL_S = 0.1
_MANIFEST = "manifest.json"
_FORMAT_VERSION = 1
_ANY_COMPILER = "nvcc-*"
REMEDY = "Set NVFP4_CUTLASS_CACHE to a folder with free space that only you can write to."


def root() -> Path:
    if chosen := os.environ.get("NVFP4_CUTLASS_CACHE"):
        return Path(chosen).expanduser().absolute()
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(caches, "nvfp4_cutlass").absolute()


def why_unwritable(folder: Path) -> str | None:
    """Returns the reason why no build can be stored in `folder`, or None. It creates nothing."""
    with contextlib.suppress(FileNotFoundError):  # It may have been deleted just now.
        if os.path.isdir(folder) and (exposure := permissions.exposure(folder, root())):
            return exposure.cause
    existing = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if not os.path.isdir(existing):
        return f"{existing} is not a folder"
    if not os.access(existing, os.W_OK | os.X_OK):
        return f"{existing} is read-only"
    return None


def _remove_unless(is_right_kind: Callable[[int], bool], path: Path) -> None:
    """Deletes what is at `path` unless its mode passes the test. A link's target is kept."""
    if path.parent != root() and path.parent.is_symlink():
        return
    # Another process may have made the same repair meanwhile.
    with contextlib.suppress(FileNotFoundError, IsADirectoryError, NotADirectoryError):
        mode = path.lstat().st_mode
        if is_right_kind(mode):
            return
        if stat.S_ISDIR(mode):
            shutil.rmtree(path)
        else:
            path.unlink()


def make_folder(folder: Path) -> None:
    """Creates the root or a folder just inside it, closed to other users whatever the umask."""
    root().mkdir(mode=0o755, parents=True, exist_ok=True)
    if folder.parent == root() and not folder.is_dir():
        _remove_unless(stat.S_ISDIR, folder)
    folder.mkdir(mode=0o755, exist_ok=True)


def writable_root() -> Path:
    """Returns the root or, if that is unusable, a folder that lasts as long as this process."""
    reason = why_unwritable(root())
    if reason is None:
        try:
            make_folder(root())
            return root()
        except OSError as error:
            reason = str(error)
    return _stand_in(reason)


def writable_folder(name: str) -> Path:
    """Returns a folder just inside the root, after creating or repairing it."""
    folder = writable_root() / name
    _remove_unless(stat.S_ISDIR, folder)
    folder.mkdir(mode=0o755, exist_ok=True)
    with contextlib.suppress(PermissionError):
        folder.chmod(0o755)
    if reason := why_unwritable(folder):
        folder = _stand_in(reason) / name
        folder.mkdir(mode=0o755, exist_ok=True)
    return folder


_stand_ins: dict[Path, Path] = {}


def _stand_in(reason: str) -> Path:
    folder = root()
    if folder not in _stand_ins or not _stand_ins[folder].is_dir():
        warnings.warn(
            f"cannot use the kernel cache {folder}: {reason}. Every run will compile again. "
            f"{REMEDY}",
            PerformanceWarning,
            stacklevel=2,
        )
        _stand_ins[folder] = Path(tempfile.mkdtemp(prefix="nvfp4_cutlass-"))
        atexit.register(_remove_if_owner, _stand_ins[folder], os.getpid())
    return _stand_ins[folder]


def _remove_if_owner(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # A forked child inherits exit handlers.
        shutil.rmtree(folder, ignore_errors=True)


def write_error(cause: object) -> BuildError:
    return BuildError(f"cannot write to the kernel cache {root()}: {cause}. {REMEDY}")


def check_for_full_disk(output: str) -> None:
    """Raises BuildError if a tool's output shows that it had no room to write."""
    if full := re.search("No space left on device|Disk quota exceeded", output):
        raise write_error(full[0])
    if "fatal error: when writing output to" in output:  # g++ can follow this with a stale errno.
        raise write_error("g++ could not write its output (No space left on device, or a quota)")


def say(message: str) -> None:
    # A daemon's stderr may be gone, which is no reason to fail a build.
    with contextlib.suppress(OSError, ValueError):
        if sys.stderr:
            print(f"nvfp4_cutlass: {message}", file=sys.stderr, flush=True)


@contextlib.contextmanager
def try_lock(file: Path) -> Iterator[bool]:
    """Holds the lock and yields True, or yields False at once if another process has it."""
    # After a run under sudo the file may be root's.
    _remove_unless(lambda mode: stat.S_ISREG(mode) and os.access(file, os.R_OK | os.W_OK), file)
    file.parent.stat()  # filelock would create a deleted cache again, with the wrong mode.
    with contextlib.ExitStack() as held:
        taken = True
        try:
            held.enter_context(filelock.FileLock(file, timeout=0, mode=0o644))
        except filelock.Timeout:
            taken = False
        except OSError as error:
            if error.errno not in (errno.ENOLCK, errno.EOPNOTSUPP):  # Some mounts have no locks.
                raise
        yield taken


@contextlib.contextmanager
def lock(folder: Path, deadline: float | None = None) -> Iterator[None]:
    """Holds the folder's lock. At the deadline it is taken from a holder that is stuck."""
    deadline = deadline or time.monotonic() + STUCK_S
    while True:
        with try_lock(folder / LOCK) as taken:
            if taken:
                yield
                return
        if time.monotonic() >= deadline:
            (folder / LOCK).unlink(missing_ok=True)
        time.sleep(POLL_S)


def write_text(path: Path, text: str) -> None:
    """Replaces a file atomically, so a reader sees the old text or the new and never a part."""
    make_folder(path.parent)
    _remove_unless(stat.S_ISREG, path)
    with tempfile.TemporaryDirectory(dir=path.parent) as work:
        Path(work, path.name).write_text(text, encoding="utf-8")
        Path(work, path.name).replace(path)


def _manifest_of(library: Path) -> dict[str, int | str]:
    content = library.read_bytes()
    digest = hashlib.sha256(content).hexdigest()
    return {"version": _FORMAT_VERSION, "size": len(content), "sha256": digest}


def _objection_to(entry: Path) -> Objection | None:
    library, manifest = entry / LIBRARY, entry / _MANIFEST
    with contextlib.suppress(OSError, ValueError):
        for path in (entry.parents[1], entry.parent, entry, library):
            if exposure := permissions.exposure(path, entry.parents[1]):
                return exposure
        # Loading a truncated library would kill the process with SIGBUS.
        are_files = library.is_file() and manifest.is_file()
        if are_files and json.loads(manifest.read_bytes()) == _manifest_of(library):
            return None
    damage = Objection(f"{entry} is damaged", "Copy it again from where it was built.")
    return permissions.denial(library) or permissions.denial(manifest) or damage


def _entries(folder: Path, pattern: str) -> list[Path]:
    # The oldest compiler's build asks the least of the driver.
    return [folder / name for name in sorted(glob.glob(pattern, root_dir=folder))]


def entry_name(nvcc: toolchain.Nvcc) -> str:
    return f"nvcc-{toolchain.dotted(nvcc.version)}"


def folder_name(spec: BuildSpec, included: dict[str, str] | None = None) -> str:
    return f"{spec.label}-{spec.key(included)}"


def is_sound(entry: Path) -> bool:
    """Tells whether the entry's library is whole, and safe from other users."""
    return _objection_to(entry) is None


def find(spec: BuildSpec) -> Path | None:
    """Returns the library that the present nvcc built or, if nothing can be built, any nvcc's."""
    try:
        toolchain.find_ninja()
        pattern = entry_name(toolchain.find_nvcc(spec.oldest_nvcc))
    except BuildError:
        pattern = _ANY_COMPILER
    name = folder_name(spec)
    for folder in filter(None, (root(), _stand_ins.get(root()))):
        for entry in filter(is_sound, _entries(folder / name, pattern)):
            return entry / LIBRARY
    return None


def why_refused(spec: BuildSpec) -> Objection | None:
    """Returns the reason why `find` could not use or read a library, or None if there is none."""
    folder = root() / folder_name(spec)
    objections = filter(None, map(_objection_to, _entries(folder, _ANY_COMPILER)))
    return next(objections, None) or permissions.denial(folder)


def publish(built: Path, entry: Path) -> None:
    """Moves a finished build into the cache, in the place of whatever damaged entry is there."""
    (built / _MANIFEST).write_text(json.dumps(_manifest_of(built / LIBRARY)))
    for path in (built, *built.iterdir()):
        path.chmod(0o755 if path == built else 0o644)
    _remove_unless(lambda _: is_sound(entry), entry)
    # The build may lie on another file system, and only a rename within one is atomic.
    with tempfile.TemporaryDirectory(prefix=".new-", dir=entry.parent) as beside:
        try:
            Path(shutil.move(built, beside)).rename(entry)
        except OSError:
            if not is_sound(entry):  # Otherwise another process was first, which is as good.
                raise
