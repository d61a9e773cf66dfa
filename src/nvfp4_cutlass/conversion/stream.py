"""From a 16-bit checkpoint to a 4-bit one, with one set of layers in memory at a time."""

import json
import shlex
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
from transformers.utils.logging import tqdm

from ..checkpoint.adapters import Parts
from ..checkpoint.files import Checkpoint, read_json
from ..checkpoint.settings import SECTIONS
from ..checkpoint.staging import check_free, staged
from ..checkpoint.survey import survey
from ..checkpoint.writer import Writer
from ..integrations.floats import FloatWeights
from ..integrations.hub import ModelFiles
from ..integrations.names import StoredNames
from ..integrations.pretrained import check_loadable, skeleton
from .calibration import Observations, observe
from .choice import Choice
from .encoding import encode_set, in_sets, warn_of_unreached
from .save import finish, one_by_one
from .targets import LinearTarget, Target

_PIECE_VALUES = 1 << 24


@dataclass
class Summary:
    bytes_before: int = 0
    bytes_after: int = 0
    layers: int = 0
    values: int = 0
    left_float: list[str] = field(default_factory=list)
    # By layer: the sum of its squared errors, and of its squared weights.
    squares: dict[str, tuple[float, float]] = field(default_factory=dict)


class Job:
    """Making one downloads the model, and refuses all that its settings and headers show."""

    def __init__(
        self, name: str, out: Path, ignore: Sequence[str], overwrite: bool, revision: str | None
    ) -> None:
        self._files = files = ModelFiles(name, "", {"revision": revision})
        if out.expanduser().resolve() == files.folder.resolve():
            raise ValueError(f"{out}: is the model's own folder; pass another")
        self._out, self._overwrite = check_free(out, overwrite), overwrite
        if files.has_adapter():
            raise ValueError(f"{name}: holds a peft adapter; merge it into its base model first")
        self._model = skeleton(files.folder)
        if any(read_json(files.folder / "config.json").get(key) for key in SECTIONS):
            raise ValueError(f"{name}: is quantized already; pass the 16-bit model")
        choice = Choice(self._model, [..., *ignore])
        if choice.unmatched:
            raise ValueError(f"--ignore: no module matches {choice.unmatched}")
        choice.raise_if_refused(lambda patterns: f"pass --ignore {shlex.join(patterns)}")
        self._companions = files.companions()
        self._checkpoint = Checkpoint(files.weights(None))
        if quantized := survey(self._checkpoint):
            raise ValueError(f"{quantized[0].where}: is quantized already; pass the 16-bit model")
        self._weights = FloatWeights(self._model, self._checkpoint)
        self._names = StoredNames(self._model)
        self._targets = [target for target in choice.targets if self._is_stored_alone(target)]
        if not self._targets:
            raise ValueError(f"{name}: all of its layers are tied, or are rearranged as they load")
        self._observed: Observations | None = None

    @property
    def folder(self) -> Path:
        return self._files.folder

    def _is_stored_alone(self, target: Target) -> bool:
        """Any other layer would not be found by a loader, or not as one weight."""
        tied = self._model.all_tied_weights_keys
        keys = [f"{name}.{part}" for name in target.names for part in target.parameter_names()]
        if len(target.names) > 1 or {*tied, *tied.values()}.intersection(keys):
            return False
        if isinstance(target, LinearTarget) and self._weights.rearranged.intersection(keys):
            return False
        return all(key in self._weights.sources for key in keys)

    def calibrate(self, batches: Iterable[torch.Tensor], method: str, device: torch.device) -> None:
        """The one step that needs the whole model in memory."""
        model = type(self._model).from_pretrained(self.folder, dtype="auto", device_map=device)
        twins = [type(t)(t.names[0], model.get_submodule(t.names[0])) for t in self._targets]
        self._observed = observe(model, twins, batches, wants_moments=method == "search")
        warn_of_unreached(twins, self._observed)

    def run(self, method: str, activations: str, device: torch.device, shard_bytes: int) -> Summary:
        entries, sources = self._checkpoint.entries, self._weights.sources
        summary = Summary(bytes_before=sum(e.nbytes for e in entries.values()))
        keys = (f"{t.names[0]}.{part}" for t in self._targets for part in t.parameter_names())
        taken = {source for key in keys for source in sources[key]}
        with staged(self._out, self._overwrite) as folder:
            writer = Writer(folder, shard_bytes)
            for targets in tqdm(in_sets(self._model, self._targets), desc="Quantizing"):
                self._write_set(writer, targets, method, activations, device, summary)
            for key in (key for key in entries if key not in taken):
                writer.add_tensor(key, entries[key].read())
            self._finish(writer, summary)
            for file in self._companions:
                own = file.relative_to(self.folder)
                if self._overwrite or not (self._out / own.parts[0]).exists():
                    (folder / own).parent.mkdir(exist_ok=True)
                    shutil.copyfile(file, folder / own)
            check_loadable(Checkpoint(folder))
        summary.bytes_after = writer.nbytes
        return summary

    def _write_set(
        self,
        writer: Writer,
        targets: list[Target],
        method: str,
        activations: str,
        device: torch.device,
        summary: Summary,
    ) -> None:
        for target in targets:
            for part in target.parameter_names():
                values = self._weights.read(f"{target.names[0]}.{part}").to(device)
                setattr(target.module, part, torch.nn.Parameter(values, requires_grad=False))
            try:
                target.check()
            except (TypeError, ValueError) as error:
                raise ValueError(f"layer {target.names[0]!r}: {error}") from None
        encoded = encode_set(targets, method, activations, self._observed or {})
        for target, sides in zip(targets, encoded, strict=True):
            _note(summary, target, sides)
            name = target.names[0]
            for stored, parts in one_by_one(self._names, name, sides):
                writer.add_layer(self._stored_name(name) if "" in sides else stored, parts)
            target.module.to_empty(device="meta", recurse=False)

    def _stored_name(self, name: str) -> str:
        keys = self._weights.sources.get(key := f"{name}.weight", ())
        if len(keys) == 1 and key not in self._weights.rearranged and keys[0].endswith(".weight"):
            return keys[0].removesuffix(".weight")
        return self._names.layer(name)

    def _finish(self, writer: Writer, summary: Summary) -> None:
        entries, quantized = self._checkpoint.entries, {t.names[0] for t in self._targets}
        # A draft head, which transformers has no place for; and weights that it splits.
        unseen = [
            key.removesuffix(".weight")
            for name, keys in self._weights.sources.items()
            for key in keys
            if key.endswith(".weight") and len(entries[key].shape) == 2
            if name.rpartition(".")[0] not in quantized and not self._weights.is_plain(name)
        ]
        config = json.loads((self.folder / "config.json").read_bytes())
        finish(writer, self._model, config, quantized, self._stored_name, unseen)
        summary.left_float = [
            name
            for name, module in self._model.named_modules()
            if isinstance(module, torch.nn.Linear) and name not in quantized
        ]


def _note(summary: Summary, target: Target, sides: dict[str, Parts]) -> None:
    error = total = 0.0
    for side, (floats, _) in target.sides().items():
        step = max(1, _PIECE_VALUES // floats[0].numel())
        for piece in (slice(first, first + step) for first in range(0, len(floats), step)):
            wanted = floats[piece].float()
            error += float((sides[side].weight[piece].dequantize() - wanted).square().sum())  # type: ignore[index]
            total += float(wanted.square().sum())
        summary.layers += floats.shape[:-2].numel()
        summary.values += floats.numel()
    summary.squares[target.names[0]] = (error, total)
