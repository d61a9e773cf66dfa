"""The model and the texts of the accuracy benchmarks."""

from pathlib import Path
from pydoc_data.topics import topics

import torch

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LICENCE = Path("/usr/share/common-licenses/GPL-3")
LENGTH = 512


def _sequences(tokenizer, text: str, count: int) -> torch.Tensor:
    ids = tokenizer(text, verbose=False).input_ids
    if len(ids) < count * LENGTH:
        raise SystemExit(f"A text has {len(ids)} tokens, and {count * LENGTH} are needed.")
    return torch.tensor(ids[: count * LENGTH]).view(count, LENGTH)


def _help() -> str:
    return "\n".join(topics[topic] for topic in sorted(topics))


def for_evaluation(tokenizer, other: Path) -> dict[str, torch.Tensor]:
    return {
        "help": _sequences(tokenizer, _help(), 4),
        other.name: _sequences(tokenizer, other.read_text(encoding="utf-8"), 2),
    }


def for_calibration(tokenizer) -> torch.Tensor:
    """From the second half of Python's help, less any paragraph that its first half has too."""
    paragraphs = _help().split("\n\n")
    half = len(paragraphs) // 2
    first = set(paragraphs[:half])
    return _sequences(tokenizer, "\n\n".join(p for p in paragraphs[half:] if p not in first), 16)
