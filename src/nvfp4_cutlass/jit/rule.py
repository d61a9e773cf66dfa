"""The program that ninja runs for each job, in a process group of its own.

It locks the key only while it compiles, and never waits for that lock, so it cannot deadlock.
"""

import contextlib
import functools
import json
import os
import pickle
import select
import signal
import threading
import time
from pathlib import Path

from ..errors import BuildError
from . import cache

REPORT = "nvfp4 report: "


def main(number: int, pipe: int) -> None:
    """Builds the numbered job of the current folder, and reports to the requester by `pipe`."""

    @functools.cache  # Each state is reported once.
    def report(state: str, error: object = "") -> None:
        # One short write is never interleaved with those of other rules.
        os.write(pipe, f"\n{REPORT}{json.dumps([number, state, str(error)])}\n".encode())

    for interrupt in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(interrupt, lambda *_: os.killpg(os.getpid(), signal.SIGKILL))
    threading.Thread(target=_die_with_the_requester, args=[pipe], daemon=True).start()
    try:
        job, limits = pickle.loads(Path(f"{number}.job").read_bytes())
        with contextlib.ExitStack() as held:
            while not cache.is_sound(job.entry) and not limits.try_claim(job.gigabytes, held):
                report("queued")
                time.sleep(cache.POLL_S)
            has_key = held.enter_context(cache.try_lock(job.entry.parent / cache.LOCK))
            if not cache.is_sound(job.entry):
                report("compiling" if has_key else "skipped")
                if not has_key:
                    return
                job.compile(Path(f"{number}.work").absolute())
        report("finished")
    except FileNotFoundError as error:  # The cache was deleted, and the requester tries again.
        print(error)
    except (BuildError, OSError) as error:
        report("finished", cache.write_error(error) if isinstance(error, OSError) else error)


def _die_with_the_requester(pipe: int) -> None:
    """Kills this rule and its compiler once the pipe has no reader."""
    errors = select.poll()
    errors.register(pipe, select.POLLERR)
    errors.poll()
    os.killpg(os.getpid(), signal.SIGKILL)
