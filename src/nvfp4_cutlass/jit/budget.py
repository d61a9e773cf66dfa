"""Decides whether one more compiler fits beside those that run."""

import os
from collections.abc import Sequence

from ..errors import BuildError
from . import resources


class Budget:
    """`ours` and `others` are the gigabytes of each compiler, of this build and of other builds."""

    def __init__(self) -> None:
        chosen = os.environ.get("MAX_JOBS")
        if chosen and (not chosen.isdecimal() or int(chosen) < 1):
            raise BuildError(f"MAX_JOBS must be a positive whole number, got {chosen!r}")
        self._overridden = bool(chosen)
        self.jobs = int(chosen) if chosen else resources.cores()
        self._gigabytes = 0.0

    def measure(self, claims: Sequence[int]) -> None:
        # While compilers run, what is free is only a lower bound on what they may have in all.
        free = resources.free_gigabytes()
        self._gigabytes = max(self._gigabytes, free) if claims else free

    def admits(self, gigabytes: int, ours: Sequence[int], others: Sequence[int]) -> bool:
        if self._overridden:
            return len(ours) < self.jobs
        claims = [*ours, *others]
        # Too many jobs for the cores only slows them, so each build may have one.
        if ours and len(claims) >= self.jobs:
            return False
        # A job that is too big for the memory is still tried, alone.
        return not claims or sum(claims) + gigabytes <= self._gigabytes
