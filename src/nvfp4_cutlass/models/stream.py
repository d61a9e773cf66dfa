"""Turns a 16-bit or FP8 checkpoint into a 4-bit one, with one set of layers in memory at a time."""

import json
import shutil
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import torch
from transformers.utils.logging import tqdm

from ..checkpoint.declaration import Declaration
from ..checkpoint.destination import Destination
from ..checkpoint.files import Checkpoint
from ..checkpoint.fp8_source import with_fp8_decoded
from ..checkpoint.parsers import Parts
from ..checkpoint.refusals import some_of
from ..checkpoint.views import View
from ..checkpoint.writer import Writer, encode
from ..integrations.hub import ModelFiles
from ..integrations.transformers.extras import cache_scales
from ..integrations.transformers.floats import FloatWeights
from ..integrations.transformers.names import StoredNames
from ..integrations.transformers.pretrained import check_loadable, load_floats, skeleton
from ..integrations.transformers.sources import open_source
from . import servers
from .calibration import Observations, observe
from .encoding import in_sets, warn_of_unreached
from .export import declare_rest, stored_layers
from .stored_floats import Summary, chosen_targets, quantize_stored, without_quantization
from .targets import LinearTarget, Target


class Job:
    """Quantizes one checkpoint. Making a job downloads it, and checks its settings and headers."""

    def __init__(
        self,
        files: ModelFiles,
        out: Path,
        ignore: Sequence[str],
        overwrite: bool,
        for_servers: bool = True,
    ) -> None:
        name, self.folder, self._for_servers = files.name, files.folder, for_servers
        if files.has_adapter():
            raise ValueError(f"{name}: holds a peft adapter; merge it into its base model first")
        self._model = skeleton(files.folder)
        self.config = self._model.config
        targets = chosen_targets(files, self._model, out, ignore)
        self._companions = files.companions()
        sources = [files.folder / "config.json", *self._companions.values()]
        Destination(out, overwrite, sources, self._companions)  # This refuses before the download.
        self._open(checkpoint := open_source(files))
        sources += {entry.file for entry in checkpoint.entries.values()}
        self._destination = Destination(out, overwrite, sources, self._companions)
        self._targets = [target for target in targets if self._is_stored_alone(target)]
        if not self._targets:
            raise ValueError(f"{name}: all of its layers are tied, or are rearranged as they load")
        self._observed: Observations | None = None
        outline = Declaration()
        for target in self._targets:  # One expert stands for all.
            own, is_linear = target.names[0], isinstance(target, LinearTarget)
            stored = self._stored_name(own) if is_linear else self._names.expert(own, 0, "up")
            outline.add_layer(stored, ({}, {}))
        self._complete(outline)

    def _open(self, checkpoint: Checkpoint) -> None:
        entries = checkpoint.entries
        self._bytes_before = sum(entry.nbytes for entry in entries.values())
        floats = (e for e in entries.values() if e.dtype in ("BF16", "F16", "F32"))
        first = next((entry.empty("meta").dtype for entry in floats), torch.bfloat16)
        is_usable = self.config.dtype in (torch.bfloat16, torch.float16, torch.float32)
        self._dtype = self.config.dtype if is_usable else first
        keys, self._cache = cache_scales(self._model, checkpoint)
        rest = View(checkpoint.folder, {k: v for k, v in entries.items() if k not in keys})
        self._weights = FloatWeights(self._model, with_fp8_decoded(rest, self._dtype))
        self._names = StoredNames(self._model)
        if self._weights.left_out:
            warnings.warn(
                f"{type(self._model).__name__} has no module for these tensors, so they are left "
                f"out, as transformers leaves them: {some_of(sorted(self._weights.left_out))}",
                stacklevel=3,
            )

    def _is_stored_alone(self, target: Target) -> bool:
        """Returns False for a layer that a loader would not find, or not as a weight of its own."""
        tied = self._model.all_tied_weights_keys
        keys = [f"{name}.{part}" for name in target.names for part in target.parameter_names()]
        if len(target.names) > 1 or {*tied, *tied.values()}.intersection(keys):
            return False
        if isinstance(target, LinearTarget) and self._weights.rearranged.intersection(keys):
            return len(self._names.stored_rows(target.names[0], 0)) > 1
        return all(key in self._weights.sources for key in keys)

    def calibrate(self, batches: Iterable[torch.Tensor], method: str, device: torch.device) -> None:
        """Runs the batches through the model, which is the one step that holds all of it."""
        model = load_floats(self._weights.checkpoint, self._dtype, device)
        loaded = [type(t)(t.names[0], model.get_submodule(t.names[0])) for t in self._targets]
        self._observed = observe(model, loaded, batches, wants_moments=method == "search")
        warn_of_unreached(loaded, self._observed)

    def run(self, method: str, activations: str, device: torch.device, shard_bytes: int) -> Summary:
        summary, declaration = Summary(self._bytes_before), Declaration(self._cache.cache_scheme)
        keys = (f"{t.names[0]}.{part}" for t in self._targets for part in t.parameter_names())
        taken = {source for key in keys for source in self._weights.sources[key]}
        with self._destination.staged() as folder:
            writer = Writer(folder, shard_bytes)
            for targets in tqdm(in_sets(self._model, self._targets), desc="Quantizing"):
                for name, parts in self._quantize(targets, method, activations, device, summary):
                    declaration.add_layer(name, layer := encode(parts))
                    writer.add_layer(name, layer[0])
            for key, entry in self._weights.stored.items():
                if key not in taken:
                    writer.add_tensor(key, entry.read())
            for key, scale in self._cache.floats.items():
                writer.add_tensor(key, scale)
            self._complete(declaration)
            config = without_quantization(json.loads((self.folder / "config.json").read_bytes()))
            writer.finish(config | {"quantization_config": declaration.config()})
            for own, file in self._companions.items():
                (folder / own).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, folder / own)
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*cache scales")  # They are for servers.
                check_loadable(Checkpoint(folder))
        summary.bytes_after = writer.nbytes
        summary.note_floats(self._model)
        return summary

    def _quantize(
        self,
        targets: list[Target],
        method: str,
        activations: str,
        device: torch.device,
        summary: Summary,
    ) -> Iterator[tuple[str, Parts]]:
        """Yields the layers of one fused set, by their stored names."""

        def read(name: str) -> torch.Tensor:
            return self._weights.read(name).to(device)

        observed = self._observed or {}
        for target, sides in quantize_stored(targets, read, method, activations, observed, summary):
            layers = list(stored_layers(self._names, target.names[0], sides))
            is_whole = "" in sides and len(layers) == 1
            yield from [(self._stored_name(target.names[0]), sides[""])] if is_whole else layers

    def _stored_name(self, name: str) -> str:
        keys = self._weights.sources.get(key := f"{name}.weight", ())
        if len(keys) == 1 and key not in self._weights.rearranged and keys[0].endswith(".weight"):
            return keys[0].removesuffix(".weight")
        return self._names.layer(name)

    def _complete(self, declaration: Declaration) -> None:
        """Declares what stays float, and refuses a checkpoint that a server would misread."""
        layers = {target.names[0]: target.module for target in self._targets}
        unseen = {
            key: self._weights.stored[key].shape
            for name, keys in self._weights.sources.items()
            for key in keys
            if name.rpartition(".")[0] not in layers and not self._weights.is_plain(name)
        }
        declare_rest(declaration, self._model, layers, self._stored_name, unseen)
        if self._for_servers:
            servers.check(self._model, layers, declaration, "--no-servers")
