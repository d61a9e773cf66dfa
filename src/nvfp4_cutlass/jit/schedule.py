"""Runs jobs in parallel, and shares them with other processes that want the same keys.

A key is locked only while it compiles, and no lock is waited for, so there can be no deadlock.
"""

import collections
import contextlib
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..errors import BuildError
from . import cache, locks, workspace
from .budget import Budget
from .job import Job
from .spec import BuildSpec

# A request this small in all is a call that is waiting, and does not queue behind other builds.
_SMALL_REQUEST_GIGABYTES = 4
_ATTEMPTS = 3

Outcome = Path | BuildError | OSError


def run(jobs: Sequence[Job]) -> dict[BuildSpec, Outcome]:
    """A failure does not stop the other jobs."""
    return _Schedule(jobs).run()


class _Schedule:
    def __init__(self, jobs: Sequence[Job]) -> None:
        # The biggest are the slowest, and the small ones fill the gaps.
        self._jobs = sorted(jobs, key=lambda job: -job.spec.gigabytes)
        self._is_small = sum(job.spec.gigabytes for job in jobs) <= _SMALL_REQUEST_GIGABYTES
        self._budget = Budget()
        self._running: list[Job] = []
        self._outcomes: dict[BuildSpec, Outcome] = {}
        self._losses: collections.Counter[Job] = collections.Counter()
        self._said: set[str] = set()
        self._last_progress = time.monotonic()
        self._out_of_patience = False

    def run(self) -> dict[BuildSpec, Outcome]:
        workspace.remove_abandoned(cache.writable_root())
        with contextlib.ExitStack() as cleanup:
            for job in self._jobs:
                cleanup.callback(job.close)
            while True:
                self._collect()
                if self._queued() and len(self._running) < self._budget.jobs:
                    # If the cache is being deleted, the next round makes it again.
                    with contextlib.suppress(FileNotFoundError):
                        self._start_what_fits()
                if not self._running:
                    self._look_at_others()
                if len(self._outcomes) == len(self._jobs):
                    return self._outcomes
                time.sleep(locks.POLL_S)

    def _queued(self) -> list[Job]:
        return [j for j in self._jobs if j not in self._running and j.spec not in self._outcomes]

    def _collect(self) -> None:
        for job in [job for job in self._running if job.has_ended()]:
            if job.was_interrupted():  # only the main thread gets a KeyboardInterrupt
                raise BuildError(f"the build of {job.spec.label} was interrupted")
            self._running.remove(job)
            with self._recording_failure(job):
                self._settle(job, job.publish())
            job.close()

    def _start_what_fits(self) -> None:
        others: list[int] = []
        with contextlib.ExitStack() as turn:
            if not self._is_small and not self._out_of_patience:
                root = cache.writable_root()
                # One process at a time, or two would claim the same memory.
                if not turn.enter_context(cache.try_lock(root / ".start.lock")):
                    return
                others = workspace.gigabytes_claimed(root, but=[j.work for j in self._running])
            self._budget.measure(self._claims() + others)
            for job in self._queued():
                if self._budget.admits(job.spec.gigabytes, self._claims(), others):
                    with self._recording_failure(job):
                        self._try_to_start(job)
                    if job not in self._running:
                        job.close()

    def _claims(self) -> list[int]:
        return [job.spec.gigabytes for job in self._running]

    def _try_to_start(self, job: Job) -> None:
        if not job.lock() and not self._out_of_patience:
            return
        if library := job.find():
            self._settle(job, library)
            return
        job.start()
        self._running.append(job)
        what = job.spec.label if len(self._jobs) == 1 else f"{len(self._jobs)} kernels"
        self._say_once(f"compiling {what} into {job.root}")

    def _look_at_others(self) -> None:
        for job in self._queued():
            if library := job.find():
                self._settle(job, library)
        if self._queued():
            self._say_once(f"waiting for another process that is writing to {cache.root()}")
        self._out_of_patience |= time.monotonic() - self._last_progress > locks.PATIENCE_S

    @contextlib.contextmanager
    def _recording_failure(self, job: Job) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError as error:  # the cache was deleted, so the job is queued again
            self._losses[job] += 1
            if self._losses[job] == _ATTEMPTS:
                message = f"{job.spec.label} lost its files in {_ATTEMPTS} builds: {error}"
                self._settle(job, BuildError(f"{message}. Is something deleting {cache.root()}?"))
        except (BuildError, OSError) as error:
            self._settle(job, error)

    def _settle(self, job: Job, outcome: Outcome) -> None:
        self._outcomes[job.spec] = outcome
        self._last_progress = time.monotonic()
        if len(self._jobs) > 1:
            cache.say(f"[{len(self._outcomes)}/{len(self._jobs)}] {job.spec.label}")

    def _say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            cache.say(message)
