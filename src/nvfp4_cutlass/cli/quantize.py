"""Turn a 16-bit transformers model into an NVFP4 checkpoint."""

import argparse
import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from tqdm import tqdm

from ..checkpoint.refusals import some_of
from ..checkpoint.writer import SHARD_BYTES
from ..formats.scaling import METHODS
from ..integrations import require_transformers
from ..runtime.device import default_device

if TYPE_CHECKING:
    from ..conversion.stream import Summary

_SEQUENCE = 512  # tokens
_CHARACTERS_PER_TOKEN = 16  # more than any text has, so that a huge file is never read whole


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a folder, or a name on the Hugging Face Hub")
    add("out", metavar="OUT", type=Path, help="the folder to write")
    add("--method", choices=METHODS, default="search", help="default: %(default)s")
    add(
        "--calibration",
        metavar="FILE",
        type=Path,
        help="UTF-8 text like what the model will see; the whole model must then fit on the device",
    )
    add(
        "--tokens",
        type=_positive,
        default=65536,
        help="how many of the file's to use at most (default: %(default)s)",
    )
    add(
        "--activations",
        choices=("16bit", "nvfp4"),
        default="16bit",
        help="nvfp4 needs --calibration (default: %(default)s)",
    )
    add(
        "--ignore",
        nargs="+",
        action="extend",
        default=[],
        metavar="PATTERN",
        help="modules to leave in floats, besides heads and routers: names, globs or re:...",
    )
    add("--device", help="default: the current GPU, or else the CPU")
    add("--revision", help="of a model on the Hub")
    add(
        "--shard-mb",
        type=_positive,
        default=SHARD_BYTES // 10**6,
        help="the size of a file (default: %(default)s)",
    )
    add("--overwrite", action="store_true", help="replace a model that OUT holds")


def run(arguments: argparse.Namespace) -> int:
    require_transformers("quantize")
    from ..conversion.stream import Job

    if arguments.activations == "nvfp4" and arguments.calibration is None:
        raise ValueError("--activations nvfp4 needs --calibration, which gives the input scales")
    device = _device(arguments.device)
    text = None
    if arguments.calibration is not None:
        text = _read(arguments.calibration, arguments.tokens * _CHARACTERS_PER_TOKEN)
    job = Job(
        arguments.model, arguments.out, arguments.ignore, arguments.overwrite, arguments.revision
    )
    if text is not None:
        batches = _batches(job.folder, text, arguments.tokens)
        job.calibrate(tqdm(batches, desc="Calibrating"), arguments.method, device)
    summary = job.run(arguments.method, arguments.activations, device, arguments.shard_mb * 10**6)
    _print(summary, arguments.out, is_calibrated=text is not None and arguments.method == "search")
    return 0


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"expected a positive integer, got {text!r}")
    return int(text)


def _device(name: str | None) -> torch.device:
    device = default_device() if name is None else torch.device(name)
    is_gpu = device.type == "cuda" and (device.index or 0) < torch.cuda.device_count()
    if device.type != "cpu" and not is_gpu:
        raise ValueError(f"--device must be cpu or a GPU of this machine, got {name!r}")
    return device


def _read(file: Path, characters: int) -> str:
    try:
        with file.expanduser().open(encoding="utf-8-sig") as stream:
            text = stream.read(characters)
    except UnicodeDecodeError as error:
        raise ValueError(f"{file}: must be UTF-8 text: {error}") from None
    if not text.strip():
        raise ValueError(f"{file}: holds no text")
    return text


def _batches(folder: Path, text: str, tokens: int) -> list[torch.Tensor]:
    """Each sequence gets the tokenizer's own first token, which models treat unlike any other."""
    import transformers

    try:
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError, TypeError) as error:
        raise ValueError(f"{folder}: --calibration needs its tokenizer: {error}") from None
    ids = tokenizer(text, verbose=False).input_ids[:tokens]
    start = ids[:1] if ids[:1] == [tokenizer.bos_token_id] else []
    if not (rest := ids[len(start) :]):
        raise ValueError(f"{folder}: --calibration needs its tokenizer, which gave no tokens")
    step = min(_SEQUENCE, tokenizer.model_max_length) - len(start)
    return [torch.tensor([start + rest[at : at + step]]) for at in range(0, len(rest), step)]


def _print(summary: "Summary", out: Path, is_calibrated: bool) -> None:
    def relative(error: float, total: float) -> float:
        return math.sqrt(error / total) if total else 0.0

    worst = max(summary.squares, key=lambda name: relative(*summary.squares[name]))
    overall = relative(*map(sum, zip(*summary.squares.values(), strict=True)))
    before, after = summary.bytes_before, summary.bytes_after
    print(f"Quantized   {summary.layers:,} layers, {summary.values:,} weights")
    print(f"Left float  {some_of(summary.left_float) or 'no Linear layer'}")
    print(f"Size        {before / 1e6:,.1f} MB -> {after / 1e6:,.1f} MB ({after / before:.0%})")
    print(
        f"Error       {overall:.1%} of the weights' norm; the most is "
        f"{relative(*summary.squares[worst]):.1%}, in {worst}"
    )
    if is_calibrated:
        print("            Calibration accepts more error in the weights for less in the outputs.")
    print(f"Written to  {out}")
