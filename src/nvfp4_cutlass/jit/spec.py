"""Describes a library to build, and computes the key under which it is cached."""

import hashlib
import os
import platform
import re
from dataclasses import dataclass, field
from pathlib import Path

from . import toolchain

_COMMON_FLAGS = (
    "-std=c++17",
    "-O3",
    "-shared",
    "-DNDEBUG",
    "--expt-relaxed-constexpr",
    # Without hidden visibility, two libraries would share a template's static variables.
    "-Xcompiler=-fPIC,-fvisibility=hidden",
    "-Xptxas=-v",
)


def _wants_line_info() -> bool:
    return os.environ.get("NVFP4_CUTLASS_LINEINFO", "0") not in ("", "0")


@dataclass(frozen=True)
class BuildSpec:
    """Describes one shared library.

    `target` names machine code, such as sm_90a, or PTX, such as compute_80. `gigabytes` is the
    memory that the compiler needs, and `headers` is the folder of the source's quoted includes.
    """

    name: str
    source: str
    target: str
    uses_cutlass: bool = False
    gigabytes: int = 1
    headers: Path = toolchain.HEADERS
    has_line_info: bool = field(default_factory=_wants_line_info)

    @property
    def label(self) -> str:
        return f"{self.name}-{self.target}"

    @property
    def _arch(self) -> str:
        return self.target.partition("_")[2]

    @property
    def oldest_nvcc(self) -> toolchain.Version:
        number = int(self._arch.rstrip("af"))
        if number == 110:
            return (13, 0)
        return (12, 9) if number >= 100 else (12, 5) if number == 90 else (12, 0)

    @property
    def flags(self) -> tuple[str, ...]:
        return (
            *_COMMON_FLAGS,
            *(["-lineinfo"] if self.has_line_info else []),
            f"-gencode=arch=compute_{self._arch},code={self.target}",
        )

    def key(self, included: dict[str, str] | None = None) -> str:
        """Hashes contents and never paths, so a cache stays valid when it or the package moves."""
        parts = [self.source, platform.machine(), *self.flags]
        parts += (included or self.included_texts()).values()
        if self.uses_cutlass:
            parts.append(toolchain.cutlass_digest(toolchain.find_cutlass().root))
        return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:16]

    def included_texts(self) -> dict[str, str]:
        """Returns the text of each header that the source includes with quotes, at any depth."""
        texts: dict[str, str] = {}
        unread = [self.source]
        while unread:
            for name in re.findall(r'^#include "(.+)"', unread.pop(), re.MULTILINE):
                if name not in texts:
                    texts[name] = (self.headers / name).read_text(encoding="utf-8")
                    unread.append(texts[name])
        return texts
