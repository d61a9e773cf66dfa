"""The folder of built libraries: <root>/<label>-<key>/nvcc-<version>/.

An entry appears by one rename and never changes afterwards, so reading takes no lock.
"""

import atexit
import contextlib
import functools
import glob
import hashlib
import json
import os
import shutil
import stat
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

from ..errors import BuildError, PerformanceWarning
from . import locks, permissions, toolchain
from .permissions import Objection
from .spec import BuildSpec

LIBRARY = "kernel.so"
LOG = "build.log"
LOCK = ".lock"
_MANIFEST = "manifest.json"
_FORMAT_VERSION = 1
_ANY_COMPILER = "nvcc-*"
REMEDY = "Set NVFP4_CUTLASS_CACHE to a folder with free space that only you can write to."


def root() -> Path:
    if chosen := os.environ.get("NVFP4_CUTLASS_CACHE"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "nvfp4_cutlass")


def why_unwritable(folder: Path) -> str | None:
    """Why no build can be stored in `folder`, or None. Creates nothing."""
    with contextlib.suppress(FileNotFoundError):  # deleted just now
        if os.path.isdir(folder) and (exposure := permissions.exposure(folder, root())):
            return exposure.cause
    existing = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if not os.path.isdir(existing):
        return f"{existing} is not a folder"
    if not os.access(existing, os.W_OK | os.X_OK):
        return f"{existing} is read-only"
    return None


def _remove_unless(is_right_kind: Callable[[int], bool], path: Path) -> None:
    """Clears one of our own names of what does not belong there. A link goes, not its target."""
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
    """The root, or a folder just inside it, closed to other users whatever the umask."""
    root().mkdir(mode=0o755, parents=True, exist_ok=True)
    if folder.parent == root() and not folder.is_dir():
        _remove_unless(stat.S_ISDIR, folder)
    folder.mkdir(mode=0o755, exist_ok=True)


def writable_root() -> Path:
    """The cache, or if that cannot be used, a folder that lasts as long as this process."""
    reason = why_unwritable(root())
    if reason is None:
        try:
            make_folder(root())
            return root()
        except OSError as error:
            reason = str(error)
    return _stand_in(reason)


def writable_folder(name: str) -> Path:
    """The folder for one key's entries, repaired if need be."""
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
        atexit.register(functools.partial(_remove_if_owner, _stand_ins[folder], os.getpid()))
    return _stand_ins[folder]


def _remove_if_owner(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # a forked child inherits exit handlers
        shutil.rmtree(folder, ignore_errors=True)


def say(message: str) -> None:
    # A daemon's stderr may be gone, which is no reason to fail a build.
    with contextlib.suppress(OSError, ValueError):
        if sys.stderr:
            print(f"nvfp4_cutlass: {message}", file=sys.stderr, flush=True)


def try_lock(file: Path) -> contextlib.AbstractContextManager[bool]:
    """Gives False, at once, if another has the lock."""
    # After a run under sudo the file may be root's.
    _remove_unless(lambda mode: stat.S_ISREG(mode) and os.access(file, os.R_OK | os.W_OK), file)
    return locks.attempt(file)


@contextlib.contextmanager
def lock(folder: Path) -> Iterator[None]:
    """Waits for the folder's lock, but not for ever."""
    deadline, announced = time.monotonic() + locks.PATIENCE_S, False
    while True:
        with try_lock(folder / LOCK) as taken:
            if taken or time.monotonic() >= deadline:
                yield
                return
        if not announced:
            say(f"waiting for another process that is writing to {folder}")
        announced = True
        time.sleep(locks.POLL_S)


def write_text(path: Path, text: str) -> None:
    """A reader sees the old file or the new one, never a part."""
    make_folder(path.parent)
    _remove_unless(stat.S_ISREG, path)
    with tempfile.TemporaryDirectory(dir=path.parent) as work:
        Path(work, path.name).write_text(text)
        Path(work, path.name).replace(path)


def keep_failure_log(spec: BuildSpec, text: str) -> Path:
    path = writable_root() / f"{spec.label}.failed.log"
    _remove_unless(lambda mode: stat.S_ISREG(mode) and os.access(path, os.W_OK), path)
    path.write_text(text, encoding="utf-8")
    return path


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


def _entry_name(nvcc: toolchain.Nvcc) -> str:
    return f"nvcc-{toolchain.dotted(nvcc.version)}"


def folder_name(spec: BuildSpec, included: dict[str, str] | None = None) -> str:
    return f"{spec.label}-{spec.key(included)}"


def find(spec: BuildSpec) -> Path | None:
    """A sound library: the present compiler's, or with no compiler, any compiler's."""
    try:
        nvcc = toolchain.find_nvcc(spec.oldest_nvcc)
    except BuildError:
        nvcc = None
    return find_named(folder_name(spec), nvcc)


def find_named(name: str, nvcc: toolchain.Nvcc | None) -> Path | None:
    for folder in filter(None, (root(), _stand_ins.get(root()))):
        for entry in _entries(folder / name, _entry_name(nvcc) if nvcc else _ANY_COMPILER):
            if _objection_to(entry) is None:
                return entry / LIBRARY
    return None


def why_refused(spec: BuildSpec) -> Objection | None:
    """Why `find` passed over a library that is there, or could not look. None if there is none."""
    folder = root() / folder_name(spec)
    objections = filter(None, map(_objection_to, _entries(folder, _ANY_COMPILER)))
    return next(objections, None) or permissions.denial(folder)


def publish(built: Path, name: str, nvcc: toolchain.Nvcc) -> Path:
    """Moves a finished build folder into the cache, and returns its library."""
    (built / _MANIFEST).write_text(json.dumps(_manifest_of(built / LIBRARY)))
    built.chmod(0o755)
    for file in built.iterdir():
        file.chmod(0o644)
    entry = writable_folder(name) / _entry_name(nvcc)
    _remove_unless(lambda _: _objection_to(entry) is None, entry)
    try:
        built.rename(entry)
    except OSError:
        if _objection_to(entry):  # otherwise another process was first, which is as good
            raise
    return entry / LIBRARY
