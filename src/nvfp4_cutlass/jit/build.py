"""Runs nvcc, through ninja, on whatever the cache lacks."""

import contextlib
import os
import re
import shlex
import shutil
import subprocess
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from ..errors import BuildError, NoCompilerError
from . import cache, toolchain
from .spec import BuildSpec

_ABANDONED_AFTER_S = 24 * 3600
_DISK_FULL = re.compile("No space left on device|Disk quota exceeded")


def ensure_built(specs: Sequence[BuildSpec]) -> list[Path]:
    """The library of each spec. Those that are missing are built in parallel."""
    found = {spec: cache.find(spec) for spec in specs}
    if missing := [spec for spec, library in found.items() if library is None]:
        for spec in missing:
            _compiler_for(spec)  # fail before anything is written
        try:
            with cache.lock(cache.writable_root()):
                found.update({spec: cache.find(spec) for spec in missing})
                found.update(_build([spec for spec in missing if found[spec] is None]))
        except OSError as error:
            raise BuildError(
                f"cannot write to the kernel cache {cache.root()}: {error}. {cache.REMEDY}"
            ) from error
    return [library for spec in specs if (library := found[spec])]


def _compiler_for(spec: BuildSpec) -> toolchain.Nvcc:
    try:
        return toolchain.find_nvcc(spec.oldest_nvcc)
    except BuildError as error:
        raise NoCompilerError(f"{spec.label} is not in the cache {cache.root()}: {error}") from None


def _build(specs: Sequence[BuildSpec]) -> dict[BuildSpec, Path]:
    if not specs:
        return {}
    root = cache.writable_root()
    _remove_abandoned(root)
    what = specs[0].label if len(specs) == 1 else f"{len(specs)} kernels"
    cache.say(f"compiling {what} into {root}")
    with tempfile.TemporaryDirectory(prefix=".build-", dir=root) as name:
        work = Path(name)
        names = [_copy_sources(work, job, spec) for job, spec in enumerate(specs)]
        _write_jobs(work, specs)
        output = _run_ninja(work, specs)
        # Keep every success before reporting the first failure.
        built = {
            spec: cache.publish(work / str(job), names[job], _compiler_for(spec))
            for job, spec in enumerate(specs)
            if (work / f"{job}.done").exists()
        }
        for job, spec in enumerate(specs):
            if spec not in built:
                if full := _DISK_FULL.search(output):
                    raise OSError(full[0])
                raise _failure(spec, work / str(job) / cache.LOG, output, root)
    return built


def _remove_abandoned(root: Path) -> None:
    """Clears what killed builds left behind."""
    for work in root.glob(".build-*"):
        with contextlib.suppress(OSError):
            if time.time() - work.stat().st_mtime > _ABANDONED_AFTER_S:
                shutil.rmtree(work)


def _copy_sources(work: Path, job: int, spec: BuildSpec) -> str:
    """Returns the cache name of exactly what was copied, whatever is edited during the build."""
    included = spec.included_texts()
    files = {f"{job}.include/{name}": text for name, text in included.items()}
    for name, text in {f"{job}/kernel.cu": spec.source, **files}.items():
        (work / name).parent.mkdir(parents=True, exist_ok=True)
        (work / name).write_text(text, encoding="utf-8")
    return cache.folder_name(spec, included)


def _write_jobs(work: Path, specs: Sequence[BuildSpec]) -> None:
    # nvcc mishandles spaces and commas in paths, so it sees only links inside the work folder.
    links: dict[Path, str] = {}

    def link(folder: Path) -> str:
        if folder not in links:
            links[folder] = f"link{len(links)}"
            (work / links[folder]).symlink_to(folder)
        return links[folder]

    compilers = {_compiler_for(spec) for spec in specs}
    library_dirs = {nvcc: nvcc.library_dirs() for nvcc in compilers}
    # The output goes to ninja as well, because a full disk has no room for the log.
    rule = "($job && touch $out) 2>&1 | tee $log"
    lines = ["rule nvcc", f"  command = {rule}", "  description = $label"]
    for size in {spec.gigabytes for spec in specs}:
        lines += [f"pool gb{size}", f"  depth = {_parallel_jobs(size)}"]
    for job, spec in enumerate(specs):
        nvcc = _compiler_for(spec)
        words = [str(nvcc.path), *spec.flags, f"-I{job}.include"]
        if spec.uses_cutlass:
            cutlass = link(toolchain.find_cutlass().root)
            words += [f"-I{cutlass}/include", f"-I{cutlass}/tools/util/include"]
        words += [f"-L{link(folder)}" for folder in library_dirs[nvcc]]
        words += [f"{job}/kernel.cu", "-o", f"{job}/{cache.LIBRARY}"]
        command = shlex.join(words).replace("$", "$$")
        lines += [f"build {job}.done: nvcc", f"  job = {command}", f"  label = {spec.label}"]
        lines += [f"  log = {job}/{cache.LOG}", f"  pool = gb{spec.gigabytes}"]
    (work / "build.ninja").write_text("\n".join(lines) + "\n")


def _parallel_jobs(gigabytes_each: int = 1) -> int:
    if chosen := os.environ.get("MAX_JOBS"):
        if not chosen.isdecimal() or int(chosen) < 1:
            raise BuildError(f"MAX_JOBS must be a positive whole number, got {chosen!r}")
        return int(chosen)
    free = re.search(r"MemAvailable:\s+(\d+) kB", Path("/proc/meminfo").read_text())
    fit = int(free[1]) // (gigabytes_each << 20) if free else 1
    return max(1, min(len(os.sched_getaffinity(0)), fit))


def _run_ninja(work: Path, specs: Sequence[BuildSpec]) -> str:
    """Shows progress, and returns all that ninja and the compilers printed."""
    output = []
    with subprocess.Popen(
        [toolchain.find_ninja(), "-k0", f"-j{_parallel_jobs()}"],
        cwd=work,
        env={**os.environ, "NINJA_STATUS": "[%f/%t] ", "TMPDIR": ".", "LC_ALL": "C"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
    ) as ninja:
        for line in ninja.stdout or ():
            output.append(line)
            if len(specs) > 1 and line.startswith("["):
                cache.say(line.rstrip())
    return "".join(output)


def _failure(spec: BuildSpec, log: Path, ninja_output: str, root: Path) -> BuildError:
    text = log.read_text(errors="replace") if log.exists() else ninja_output
    kept = root / f"{spec.label}.failed.log"
    kept.write_text(text)
    first = re.search(r"^.*(error|fatal|not found|Killed).*$", text, re.MULTILINE | re.I)
    cause = first[0].strip() if first else text.strip()[-200:] or "the compiler was stopped"
    if "Killed" in text or "signal 9" in text:
        remedy = "The compiler may have run out of memory: set MAX_JOBS=1."
    elif "host compiler" in text:
        remedy = "nvcc needs a g++ that it supports on PATH: install one."
    else:
        remedy = "Run `nvfp4-cutlass doctor` to check nvcc, its host compiler and CUTLASS."
    return BuildError(f"{spec.label} failed to compile: {cause}\nThe log is {kept}. {remedy}")
