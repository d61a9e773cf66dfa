"""Keeps the compilers of all processes on this host within its cores and memory.

Each running compiler holds the lock of a claim: a file whose name says how much memory it needs.
"""

import contextlib
import hashlib
import os
import socket
import sys
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from ..errors import BuildError
from . import cache, resources

# A request this small is a call that is waiting, so it does not queue behind other requests.
_SMALL_REQUEST_GIGABYTES = 4


@dataclass(frozen=True)
class Limits:
    """Says how many compilers may run, in how much memory, and whether other requests' count."""

    jobs: int
    gigabytes: int
    is_shared: bool
    request: str = field(default_factory=lambda: uuid.uuid4().hex)

    @classmethod
    def measure(cls, request_gigabytes: int) -> "Limits":
        if chosen := os.environ.get("MAX_JOBS"):
            if not chosen.isdecimal() or int(chosen) < 1:
                raise BuildError(f"MAX_JOBS must be a positive whole number, got {chosen!r}")
            return cls(int(chosen), sys.maxsize, is_shared=False)
        is_shared = request_gigabytes > _SMALL_REQUEST_GIGABYTES
        return cls(resources.cores(), int(resources.free_gigabytes()), is_shared)

    def pool_depth(self, gigabytes: int) -> int:
        """Returns how many compilers of this size may run at once."""
        return max(1, min(self.jobs, self.gigabytes // max(1, gigabytes)))

    def try_claim(self, gigabytes: int, held: contextlib.ExitStack) -> bool:
        """Claims room for one compiler until `held` closes, or returns False if there is none."""
        if not self.is_shared:
            return True
        host = hashlib.sha256(socket.gethostname().encode()).hexdigest()[:8]
        folder = cache.writable_folder(f".claims-{host}")
        with cache.lock(folder):  # Otherwise two rules could claim the same room.
            claims = list(self._running(folder))
            # Each request may have one core, and a job that exceeds the memory runs alone.
            has_core = len(claims) < self.jobs or all(by != self.request for by, _ in claims)
            has_memory = not claims or sum(size for _, size in claims) + gigabytes <= self.gigabytes
            claim = folder / f"{self.request}-{gigabytes}-{time.time_ns()}.claim"
            return has_core and has_memory and held.enter_context(cache.try_lock(claim))

    def _running(self, folder: Path) -> Iterator[tuple[str, int]]:
        """Yields the request and gigabytes of each running compiler, except others' stuck ones."""
        for file in folder.glob("*-*-*.claim"):
            request, gigabytes, start_ns = file.stem.split("-")
            with cache.try_lock(file) as has_ended:
                if has_ended:
                    file.unlink(missing_ok=True)
                elif request == self.request or time.time() - int(start_ns) / 1e9 < cache.STUCK_S:
                    yield request, int(gigabytes)
