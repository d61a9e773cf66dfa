"""One run of nvcc, from the lock on its key to the published library."""

import contextlib
import os
import re
import signal
import subprocess
from collections.abc import Sequence
from pathlib import Path

from ..errors import BuildError
from . import cache, toolchain, workspace
from .spec import BuildSpec

_DISK_FULL = re.compile("No space left on device|Disk quota exceeded")
_OUT = "out"  # the part of the work folder that becomes the entry


class Job:
    def __init__(self, spec: BuildSpec, nvcc: toolchain.Nvcc, library_dirs: Sequence[Path]) -> None:
        self.spec, self._nvcc, self._library_dirs = spec, nvcc, library_dirs
        # The name is that of exactly what is compiled, whatever is edited during the build.
        self._included = spec.included_texts()
        self._name = cache.folder_name(spec, self._included)
        self._held = contextlib.ExitStack()
        self.work: Path | None = None

    def find(self) -> Path | None:
        return cache.find_named(self._name, self._nvcc)

    def lock(self) -> bool:
        """False if another has the key. Either way `close` must follow."""
        folder = cache.writable_folder(self._name)
        self.root = folder.parent
        return self._held.enter_context(cache.try_lock(folder / cache.LOCK))

    def start(self) -> None:
        work = self._held.enter_context(workspace.create(self.root, self.spec.gigabytes))
        self.work, self._output = work, b""
        sources = {work / "include" / name: text for name, text in self._included.items()}
        sources[work / _OUT / "kernel.cu"] = self.spec.source
        for path, text in sources.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8")
        self._inputs = [*sources, work / cache.LOCK]
        command = self._command(work)
        try:
            # It stays in our process group, so that signals to the group reach it.
            self._process = subprocess.Popen(
                command,
                cwd=work,
                env={**os.environ, "TMPDIR": ".", "LC_ALL": "C"},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,  # a full disk has no room for the log
                stderr=subprocess.STDOUT,
                bufsize=0,
            )
        except OSError as error:
            self._check_inputs()
            raise BuildError(f"cannot run {self._nvcc.path}: {error}") from error
        self._held.callback(self._stop)
        assert self._process.stdout
        self._pipe = self._process.stdout
        os.set_blocking(self._pipe.fileno(), False)

    def _command(self, work: Path) -> list[str]:
        words = [str(self._nvcc.path), *self.spec.flags, "-Iinclude"]
        # nvcc mishandles spaces and commas in paths, so it sees only links inside the work folder.
        if self.spec.uses_cutlass:
            (work / "cutlass").symlink_to(toolchain.find_cutlass().root)
            words += ["-Icutlass/include", "-Icutlass/tools/util/include"]
        for number, folder in enumerate(self._library_dirs):
            (work / f"lib{number}").symlink_to(folder)
            words.append(f"-Llib{number}")
        return [*words, f"{_OUT}/kernel.cu", "-o", f"{_OUT}/{cache.LIBRARY}"]

    def has_ended(self) -> bool:
        ended = self._process.poll() is not None
        self._output += self._pipe.read() or b""
        return ended

    def was_interrupted(self) -> bool:
        # nvcc catches the signal, and reports it of the tool that it was running.
        reported = re.search(rb"died due to signal 2\b", self._output)
        return self._process.returncode == -signal.SIGINT or bool(reported)

    def publish(self) -> Path:
        """The library of a job that has ended. FileNotFoundError means the cache was deleted."""
        assert self.work
        self._check_inputs()
        log = self._output.decode(errors="replace")
        if self._process.returncode != 0:
            raise self._failure(log)
        (self.work / _OUT / cache.LOG).write_text(log, encoding="utf-8")
        return cache.publish(self.work / _OUT, self._name, self._nvcc)

    def close(self) -> None:
        """Stops the compiler, removes its folder and releases the key."""
        self._held.close()

    def _stop(self) -> None:
        with self._process:
            if self._process.poll() is None:
                _kill_tree(self._process.pid)

    def _check_inputs(self) -> None:
        for path in self._inputs:
            path.stat()

    def _failure(self, log: str) -> BuildError | OSError:
        if full := _DISK_FULL.search(log):
            return OSError(full[0])
        if "fatal error: when writing output to" in log:  # g++ can follow this with a stale errno
            return OSError("g++ could not write its output (No space left on device, or a quota)")
        if self._process.returncode < 0:
            log += f"nvcc error: stopped by signal {-self._process.returncode}\n"
        kept = cache.keep_failure_log(self.spec, log)
        first = re.search(r"^.*(error|fatal|not found|Killed).*$", log, re.MULTILINE | re.I)
        cause = first[0].strip() if first else log.strip()[-200:] or "the compiler was stopped"
        if "Killed" in log or "signal 9" in log:
            remedy = "The compiler may have run out of memory: set MAX_JOBS=1."
        elif "host compiler" in log:
            remedy = "nvcc needs a g++ that it supports on PATH: install one."
        else:
            remedy = "Run `nvfp4-cutlass doctor` to check nvcc, its host compiler and CUTLASS."
        return BuildError(
            f"{self.spec.label} failed to compile: {cause}\nThe log is {kept}. {remedy}"
        )


def _kill_tree(pid: int) -> None:
    """nvcc's children do the work, and would outlive it."""
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signal.SIGSTOP)  # so that it starts no more of them
        with contextlib.suppress(OSError):
            for children in Path(f"/proc/{pid}/task").glob("*/children"):
                for child in children.read_text().split():
                    _kill_tree(int(child))
        os.kill(pid, signal.SIGKILL)
