"""Reads a checkpoint's float tensors into a weightless model, a parameter at a time."""

import copy
from collections import defaultdict
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import dot_natural_key

from ...checkpoint.draft import DraftNames
from ...checkpoint.files import Checkpoint, Entry
from ...checkpoint.views import View, computed
from .names import Names
from .placement import Placement


class FloatWeights:
    """Reads parameters by the model's names. Raises ValueError at once if any is missing."""

    def __init__(self, model: Any, checkpoint: Checkpoint) -> None:
        conversions = get_model_conversion_mapping(model)
        self._model, self._names = model, Names(model, conversions)
        self.left_out = self._unrelated(checkpoint.entries)
        self.stored = {k: v for k, v in checkpoint.entries.items() if k not in self.left_out}
        squares = self._names.transposed_squares({k: v.shape for k, v in self.stored.items()})
        turned = {key: _turned(self.stored[key]) for key in squares}
        self.checkpoint = View(checkpoint.folder, self.stored | turned)
        Placement(model, self.checkpoint, conversions, needs_fp4=False)
        model._weight_conversions = [rule for rule in conversions if rule.was_used()]
        self.sources: dict[str, list[str]] = defaultdict(list)  # It maps a parameter to its keys.
        self.rearranged: set[str] = set()
        for key in sorted(self.stored, key=dot_natural_key):
            targets, is_unchanged = self._names.targets(key)
            for target in targets:
                self.sources[target].append(key)
            if not is_unchanged:
                self.rearranged.update(targets)

    def _unrelated(self, entries: dict[str, Entry]) -> set[str]:
        """Returns the keys of modules that the model lacks, such as a value head from training.

        A tensor within one of the model's own modules or stacks of layers is not among them: it
        shows that config.json is wrong, so it is refused.
        """
        names, draft = self._names, DraftNames(self._model.config.get_text_config())
        targets = {key: names.targets(key)[0][0] for key in entries if not draft.head_of(key)}
        unplaced = {key: target for key, target in targets.items() if target not in names.tensors}
        _, unexpected = names.reportable_keys(set(), set(unplaced.values()))
        unrelated = {target for target in unexpected if not names.is_near_a_module(target)}
        return {key for key, target in unplaced.items() if target in unrelated}

    def is_plain(self, name: str) -> bool:
        """Returns whether the model has this parameter, just as it is stored."""
        return name in self._names.tensors and name not in self.rearranged

    def read(self, name: str) -> torch.Tensor:
        """Returns a parameter, given the model's name for it."""
        keys, entries = self.sources[name], self.checkpoint.entries
        if name not in self.rearranged:
            return entries[keys[0]].read()
        converter = copy.deepcopy(self._names.converted(self._names.renamed(keys[0]))[1])
        for key in keys:
            pattern = converter.rename_source_key(self._names.renamed(key))[1]
            converter.add_tensor(name, key, pattern, entries[key].read)
        try:
            tensor = converter.convert(name, model=self._model, config=self._model.config)[name]
        except RuntimeError as error:
            raise ValueError(f"the stored parts of {name} do not fit together: {error}") from None
        tensor = tensor[0] if isinstance(tensor, list) else tensor
        if tensor.shape != (wanted := self._names.tensors[name].shape):
            raise ValueError(
                f"{name} has shape {list(tensor.shape)}, but config.json asks for {list(wanted)}"
            )
        return tensor  # type: ignore[no-any-return]


def _turned(entry: Entry) -> Entry:
    return computed(entry, lambda: entry.read().mT.contiguous())
