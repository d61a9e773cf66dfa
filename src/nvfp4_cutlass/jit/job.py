"""Runs nvcc once, and publishes its library or explains its failure."""

import os
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

from ..errors import BuildError
from . import cache, toolchain
from .spec import BuildSpec

_SOURCE = "out/kernel.cu"  # The folder `out` becomes the cache entry.


@dataclass(frozen=True)
class Job:
    """Holds all that another process needs to build a spec, with a copy of our headers."""

    label: str
    gigabytes: int
    entry: Path
    command: list[str]
    files: dict[str, str]
    # nvcc mishandles spaces and commas in paths, so it sees other folders only through links.
    links: dict[str, Path]
    cutlass_digest: str | None

    @classmethod
    def prepare(cls, spec: BuildSpec, nvcc: toolchain.Nvcc) -> "Job":
        # The key is that of exactly what is compiled, whatever is edited during the build.
        included = spec.included_texts()
        entry = cache.writable_folder(cache.folder_name(spec, included)) / cache.entry_name(nvcc)
        files = {f"include/{name}": text for name, text in included.items()}
        files[_SOURCE] = spec.source
        links = {f"lib{number}": folder for number, folder in enumerate(nvcc.library_dirs())}
        command = [str(nvcc.path), *spec.flags, "-Iinclude", *(f"-L{name}" for name in links)]
        digest = None
        if spec.uses_cutlass:
            links["cutlass"] = toolchain.find_cutlass().root
            digest = toolchain.cutlass_digest(links["cutlass"])
            command += [f"-Icutlass/{folder}" for folder in toolchain.CUTLASS_INCLUDES]
        command += [_SOURCE, "-o", f"out/{cache.LIBRARY}"]
        return cls(spec.label, spec.gigabytes, entry, command, files, links, digest)

    def compile(self, work: Path) -> None:
        """Builds in the new folder `work`. FileNotFoundError means that the cache was deleted."""
        work.mkdir()
        for name, text in self.files.items():
            (work / name).parent.mkdir(parents=True, exist_ok=True)
            (work / name).write_text(text, encoding="utf-8")
        for name, target in self.links.items():
            (work / name).symlink_to(target)
        try:
            nvcc = subprocess.run(
                self.command,
                cwd=work,
                env=os.environ | {"TMPDIR": ".", "LC_ALL": "C"},
                stdout=subprocess.PIPE,  # A full disk would have no room for a log file.
                stderr=subprocess.STDOUT,
            )
        except OSError as error:
            raise BuildError(f"cannot run {self.command[0]}: {error}") from error
        finally:
            for name in self.files:  # A deleted cache must not be reported as a compile error.
                (work / name).stat()
        log = nvcc.stdout.decode(errors="replace")
        if nvcc.returncode < 0:
            log += f"nvcc error: stopped by signal {-nvcc.returncode}\n"
        if nvcc.returncode:
            cache.check_for_full_disk(log)
            raise self._failure(log)
        root = self.links.get("cutlass")
        if root and toolchain.cutlass_digest(root) != self.cutlass_digest:
            raise BuildError(f"the headers in {root} changed while this program ran. Restart it.")
        (work / "out" / cache.LOG).write_text(log, encoding="utf-8")
        cache.publish(work / "out", self.entry)

    def _failure(self, log: str) -> BuildError:
        kept = cache.root() / f"{self.label}.failed.log"
        cache.write_text(kept, log)
        first = re.search(r"^.*(error|fatal|not found|Killed).*$", log, re.MULTILINE | re.I)
        cause = first[0].strip()[:1000] if first else log.strip()[-200:] or "nvcc gave no reason"
        if "Killed" in log or "signal 9" in log:
            remedy = "The compiler may have run out of memory: set MAX_JOBS=1."
        elif "host compiler" in log:
            remedy = "nvcc needs a g++ that it supports on PATH: install one."
        else:
            remedy = "Run `nvfp4-cutlass doctor` to check nvcc, its host compiler and CUTLASS."
        return BuildError(f"{self.label} failed to compile: {cause}\nThe log is {kept}. {remedy}")
