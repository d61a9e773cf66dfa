"""Reads a 16-bit checkpoint's tensors into a weightless model, a parameter at a time."""

import copy
from collections import defaultdict
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import dot_natural_key

from ..checkpoint.files import Checkpoint
from .names import Names
from .plan import Plan


class FloatWeights:
    """Making one raises ValueError unless the checkpoint has just what the model needs."""

    def __init__(self, model: Any, checkpoint: Checkpoint) -> None:
        conversions = get_model_conversion_mapping(model)
        Plan(model, checkpoint, conversions, needs_fp4=False)
        model._weight_conversions = [rule for rule in conversions if rule.was_used()]
        self._model, self._entries = model, checkpoint.entries
        self._names = Names(model, conversions)
        self.sources: dict[str, list[str]] = defaultdict(list)  # stored keys, by the model's
        self.rearranged: set[str] = set()
        for key in sorted(self._entries, key=dot_natural_key):
            targets, is_unchanged = self._names.targets(key)
            for target in targets:
                self.sources[target].append(key)
            if not is_unchanged:
                self.rearranged.update(targets)

    def is_plain(self, name: str) -> bool:
        """Whether the model has this parameter, just as it is stored."""
        return name in self._names.tensors and name not in self.rearranged

    def read(self, name: str) -> torch.Tensor:
        """A parameter, by the model's name for it."""
        keys = self.sources[name]
        if name not in self.rearranged:
            return self._entries[keys[0]].read()
        converter = copy.deepcopy(self._names.converted(self._names.renamed(keys[0]))[1])
        for key in keys:
            pattern = converter.rename_source_key(self._names.renamed(key))[1]
            converter.add_tensor(name, key, pattern, self._entries[key].read)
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
