"""File locks that end with their holder, and that a forked child does not inherit."""

import contextlib
import fcntl
import io
import os
import threading
from collections.abc import Iterator
from pathlib import Path

# Locks save duplicate work and no more, so a holder that is stuck is ignored after this long.
PATIENCE_S = 600.0
POLL_S = 0.05

_open_files: set[io.FileIO] = set()
_no_fork = threading.RLock()


def _close_inherited() -> None:
    # Otherwise the child would keep the locks of a parent that is killed.
    while _open_files:
        _open_files.pop().close()
    _no_fork.release()


os.register_at_fork(
    before=_no_fork.acquire, after_in_parent=_no_fork.release, after_in_child=_close_inherited
)


@contextlib.contextmanager
def attempt(path: Path, create: bool = True) -> Iterator[bool]:
    """Holds the lock if it is free, and gives False if another has it. Never waits."""
    flags = os.O_RDWR | os.O_NOFOLLOW | (os.O_CREAT if create else 0)
    with _no_fork:
        file = io.FileIO(os.open(path, flags, 0o644), "r+")
        _open_files.add(file)
    try:
        yield _take(file)
    finally:
        with _no_fork:
            # Closing is not enough while a child that has not yet run shares the file.
            with contextlib.suppress(OSError, ValueError):
                fcntl.flock(file, fcntl.LOCK_UN)
            _open_files.discard(file)
            file.close()


def _take(file: io.FileIO) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)  # some file systems have no flock
    return True
