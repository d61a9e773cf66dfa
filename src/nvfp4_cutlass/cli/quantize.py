"""Turn a 16-bit or FP8 transformers or diffusers model into an NVFP4 checkpoint."""

import argparse
import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from tqdm import tqdm

from ..checkpoint.refusals import some_of
from ..checkpoint.writer import SHARD_BYTES
from ..formats.scaling import METHODS
from ..integrations import require
from ..models.calibration import LEAST_TOKENS, check_enough
from ..models.samples import Sample, as_sequences, read_samples
from ..models.stored_floats import Summary
from ..runtime.device import default_device

if TYPE_CHECKING:
    from ..integrations.hub import ModelFiles
    from ..models.stream import Job

_MOST_TOKENS = 1 << 24


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a folder, or a name on the Hugging Face Hub")
    add("out", metavar="OUT", type=Path, help="the folder to write")
    add("--subfolder", default="", help="of MODEL, such as a pipeline's transformer")
    add("--method", choices=METHODS, default="search", help="default: %(default)s")
    add(
        "--calibration",
        metavar="FILE",
        type=Path,
        help="text, or JSON Lines of texts or chats, like what the model will see; the whole "
        "model must then fit on the device",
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
        help="modules to leave in floats, besides the default ones: names, globs or re:...",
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
    add(
        "--no-servers",
        dest="for_servers",
        action="store_false",
        help="allow what vLLM and SGLang would misread, such as an --ignore that splits q, k and v",
    )


def run(arguments: argparse.Namespace) -> int:
    require("quantize", "transformers", "diffusers")
    from ..integrations.hub import ModelFiles

    if arguments.activations == "nvfp4" and arguments.calibration is None:
        raise ValueError("--activations nvfp4 needs --calibration, which gives the input scales")
    device = _device(arguments.device)
    samples = []
    if arguments.calibration is not None:
        if not LEAST_TOKENS <= arguments.tokens <= _MOST_TOKENS:
            raise ValueError(
                f"--tokens must be from {LEAST_TOKENS} to {_MOST_TOKENS}, got {arguments.tokens}"
            )
        samples = read_samples(arguments.calibration, arguments.tokens)
    files = ModelFiles(arguments.model, arguments.subfolder, {"revision": arguments.revision})
    job = _job(files, arguments)
    if samples:
        batches = _batches(job, samples, arguments.tokens)
        check_enough(batches, str(arguments.calibration))
        _print_amount(samples, batches)
        job.calibrate(tqdm(batches, desc="Calibrating"), arguments.method, device)
    summary = job.run(arguments.method, arguments.activations, device, arguments.shard_mb * 10**6)
    _print(summary, arguments.out, is_calibrated=bool(samples) and arguments.method == "search")
    return 0


def _job(files: "ModelFiles", arguments: argparse.Namespace) -> Any:
    require("quantize", library := files.library())
    choices = (files, arguments.out, arguments.ignore, arguments.overwrite)
    if library == "transformers":
        from ..models.stream import Job

        return Job(*choices, arguments.for_servers)
    if arguments.calibration is not None:
        raise ValueError(
            "--calibration takes text, which a diffusion model does not read. In Python, give "
            "quantize_model the model's own inputs"
        )
    from ..models import diffusion

    return diffusion.Job(*choices)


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


def _batches(job: "Job", samples: list[Sample], tokens: int) -> list[torch.Tensor]:
    from transformers import AutoTokenizer

    try:
        tokenizer: Any = AutoTokenizer.from_pretrained(job.folder, trust_remote_code=False)
    except (OSError, ValueError, TypeError) as error:
        raise ValueError(f"{job.folder}: --calibration needs its tokenizer: {error}") from None
    return as_sequences(samples, tokenizer, job.config, tokens)


def _print_amount(samples: list[Sample], batches: list[torch.Tensor]) -> None:
    tokens = sum(batch.numel() for batch in batches)
    has_chats = any(isinstance(sample.content, list) for sample in samples)
    kind = "chats, through the model's template" if has_chats else "text"
    print(f"Calibration {tokens:,} tokens of {kind}; sequences: {len(batches):,}", flush=True)


def _print(summary: Summary, out: Path, is_calibrated: bool) -> None:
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
