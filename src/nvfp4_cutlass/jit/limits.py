"""Keeps the compilers of all processes on this host within its cores and memory.

Each running compiler holds the lock of a claim: a file whose name says how much memory it needs.
"""

import contextlib
import os
import socket
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from ..errors import BuildError
from . import cache, resources

# A request this small is a call that is waiting, so it does not queue behind other requests.
_SMALL_REQUEST_GIGABYTES = 4


@dataclass(frozen=True)
class Limits:
    """Bounds one request's compilers. If it is shared, those of other requests count as well."""

    jobs: int
    gigabytes: int
    is_shared: bool
    requester: int = field(default_factory=os.getpid)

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
        folder = cache.writable_folder(f".claims-{socket.gethostname()}")
        with cache.lock(folder):  # Otherwise two rules could claim the same room.
            claims = list(self._running(folder))
            # Each process may have one core, and a job that exceeds the memory runs alone.
            has_core = len(claims) < self.jobs or self.requester not in dict(claims)
            has_memory = not claims or sum(size for _, size in claims) + gigabytes <= self.gigabytes
            claim = folder / f"{self.requester}-{gigabytes}-{time.time_ns()}.claim"
            return has_core and has_memory and held.enter_context(cache.try_lock(claim))

    def _running(self, folder: Path) -> Iterator[tuple[int, int]]:
        """Yields each running compiler's requester and gigabytes, skipping others' stuck ones."""
        for file in folder.glob("*-*-*.claim"):
            pid, gigabytes, start_ns = map(int, file.stem.split("-"))
            with cache.try_lock(file) as has_ended:
                if has_ended:
                    file.unlink(missing_ok=True)
                elif pid == self.requester or time.time() - start_ns / 1e9 < cache.STUCK_S:
                    yield pid, gigabytes
