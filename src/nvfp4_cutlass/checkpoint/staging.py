"""Files are written in a hidden folder, and enter the user's only when all of them are whole.

The files that they replace move into that hidden folder, and are deleted last. So a save that is
killed among its renames has lost nothing, and the next one puts the old files back.
"""

import contextlib
import errno
import json
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock

_HIDDEN = ".nvfp4-saving"
_JOURNAL = "arriving.json"  # It exists only while files are being moved.
# A loader starts from one of these, so they leave first and arrive last: no mixture ever loads.
_ENTRY_POINTS = ("model.safetensors", "model.safetensors.index.json", "config.json")


@contextlib.contextmanager
def staged(target: Path, displaced_by: Callable[[Path], list[Path]]) -> Iterator[Path]:
    """Gives a folder to write in, and then moves its files into `target`.

    `displaced_by` gets the written folder, and returns the files of `target` that must go. After
    an error, `target` is as it was.
    """
    with _locked(target) as hidden:
        try:
            (new := hidden / "new").mkdir(parents=True)
            yield new
            leaving = displaced_by(new)
            arriving = {file.name: file.stat().st_mtime_ns for file in new.iterdir()}
            (hidden / "journal.part").write_text(json.dumps(arriving))
            # Without this, a power cut could keep the renames and lose the contents.
            for file in hidden.rglob("*"):
                _sync(file)
            (hidden / "old").mkdir()
            (hidden / "journal.part").rename(hidden / _JOURNAL)
            for file in sorted(leaving, key=lambda file: file.name not in _ENTRY_POINTS):
                file.rename(hidden / "old" / file.name)
            for name in sorted(arriving, key=lambda name: name in _ENTRY_POINTS):
                (new / name).rename(target / name)
            (hidden / _JOURNAL).unlink()
        finally:
            _clean_up(target)


def recover(target: Path) -> None:
    """Puts back the files that a killed save had moved aside."""
    if (target / _HIDDEN / _JOURNAL).exists():
        with _locked(target):
            pass


@contextlib.contextmanager
def _locked(target: Path) -> Iterator[Path]:
    """Waits for any other save to `target`, and gives the hidden folder's path."""
    created = [folder for folder in (target, *target.parents) if not folder.exists()]
    target.mkdir(parents=True, exist_ok=True)
    lock = target / f"{_HIDDEN}.lock"
    with contextlib.ExitStack() as stack:
        stack.callback(_remove_if_empty, created)
        try:
            stack.enter_context(filelock.FileLock(lock))
        except OSError as error:
            if error.errno not in (errno.ENOLCK, errno.EOPNOTSUPP):  # Some mounts have no locks.
                raise
        stack.callback(lock.unlink, missing_ok=True)
        _clean_up(target)
        yield target / _HIDDEN


def _remove_if_empty(folders: list[Path]) -> None:
    with contextlib.suppress(OSError):
        for folder in folders:
            folder.rmdir()


def _clean_up(target: Path) -> None:
    """Undoes moves that did not finish, and only then deletes the hidden folder."""
    hidden = target / _HIDDEN
    if (journal := hidden / _JOURNAL).exists():
        arriving = json.loads(journal.read_bytes())
        for name in sorted(arriving, key=lambda name: name not in _ENTRY_POINTS):
            file, origin = target / name, hidden / "new" / name
            # The time tells our file from one that somebody has put there since.
            if not origin.exists() and file.exists() and file.stat().st_mtime_ns == arriving[name]:
                file.rename(origin)
        aside = sorted((hidden / "old").iterdir(), key=lambda file: file.name in _ENTRY_POINTS)
        if any(os.path.lexists(target / file.name) for file in aside):
            raise FileExistsError(
                f"{target}: a save was interrupted, and other files have since taken the place of "
                f"the model in {hidden / 'old'}. Move that model away, or delete {hidden}"
            )
        for file in aside:
            file.rename(target / file.name)
        journal.unlink()
    shutil.rmtree(hidden, ignore_errors=True)


def _sync(file: Path) -> None:
    if file.is_file():
        with file.open("r+b") as stream:
            os.fsync(stream.fileno())
