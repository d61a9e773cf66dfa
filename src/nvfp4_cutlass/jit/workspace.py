"""The folder in which one compiler runs.

Its name and its lock tell other processes on this host how much memory the compiler may take.
"""

import contextlib
import hashlib
import re
import shutil
import socket
import tempfile
import time
from collections.abc import Collection, Iterator
from pathlib import Path

from . import cache, locks

_ABANDONED_AFTER_S = 24 * 3600


def _prefix() -> str:
    return f".build-{hashlib.sha256(socket.gethostname().encode()).hexdigest()[:8]}"


@contextlib.contextmanager
def create(root: Path, gigabytes: int) -> Iterator[Path]:
    # Not a TemporaryDirectory, which a forked child would delete as it exits.
    folder = Path(tempfile.mkdtemp(prefix=f"{_prefix()}-{gigabytes}gb-", dir=root))
    try:
        # Locked before it gets its name, so that a look from `gigabytes_claimed` cannot collide.
        with locks.attempt(folder / "new"):
            (folder / "new").rename(folder / cache.LOCK)
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def gigabytes_claimed(root: Path, but: Collection[Path | None]) -> list[int]:
    """One number for each compiler that runs on this host."""
    claims = []
    for file in root.glob(f"{_prefix()}-*/{cache.LOCK}"):
        size = re.search(r"-(\d+)gb-", file.parent.name)
        if size and file.parent not in but:
            with contextlib.suppress(OSError), locks.attempt(file, create=False) as abandoned:
                if not abandoned:
                    claims.append(int(size[1]))
    return claims


def remove_abandoned(root: Path) -> None:
    """Clears what killed builds left behind."""
    for folder in root.glob(".build-*"):
        with contextlib.suppress(OSError):
            if time.time() - folder.stat().st_mtime > _ABANDONED_AFTER_S:
                shutil.rmtree(folder)
