"""From a checkpoint's names to a transformers model's, by transformers' own rules."""

import copy
import re
from collections.abc import Container
from types import SimpleNamespace
from typing import Any

from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

DIVERTED = "nvfp4_cutlass.reads.this"
_DRAFT_LAYER_COUNTS = ("num_nextn_predict_layers", "num_mtp_modules", "mtp_num_hidden_layers")


class Diversion(WeightRenaming):
    """Keeps transformers from reading the keys that are ours, or that nothing needs."""

    def __init__(self, keys: Container[str], aliases: dict[str, str]) -> None:
        super().__init__(DIVERTED, DIVERTED)
        self._keys, self._aliases = keys, aliases

    def rename_source_key(self, source_key: str) -> tuple[str, None]:
        if source_key in self._keys:
            return DIVERTED, None
        return self._aliases.get(source_key, source_key), None


class Names:
    def __init__(self, model: Any, conversions: list[Any]) -> None:
        self._model, self._conversions = model, conversions
        self.tensors = model.state_dict()
        self.modules = dict(model.named_modules(remove_duplicate=False))
        # Copies, since some have state.
        self._rules = copy.deepcopy(conversions)
        self._renamings = [rule for rule in self._rules if isinstance(rule, WeightRenaming)]
        self._converters = [rule for rule in self._rules if isinstance(rule, WeightConverter)]
        self._by_pattern = {p: rule for rule in self._converters for p in rule.source_patterns}

    def renamed(self, key: str) -> str:
        return rename_source_key(key, self._renamings, [])[0]

    def converted(self, renamed: str) -> tuple[str, Any]:
        """And the converter that will reshape the tensor, if any."""
        prefix = self._model.base_model_prefix
        key, pattern = rename_source_key(renamed, [], self._converters, prefix, self.tensors)
        return key, self._by_pattern.get(pattern or "")

    def targets(self, key: str) -> tuple[list[str], bool]:
        """What transformers would load a float tensor into, and whether it stays as it is."""
        target, converter = self.converted(self.renamed(key))
        if target not in self.tensors and key in self.tensors:
            return [key], True
        if converter is None:
            return [target], True
        patterns = converter.target_patterns
        return [target.replace(patterns[0], pattern) for pattern in patterns], False

    def module(self, name: str) -> str | None:
        """Its name in the model, which may have a head that the stored one lacked, or lack one."""
        prefix = f"{self._model.base_model_prefix}."
        candidates = (name, prefix + name, name.removeprefix(prefix))
        return next((each for each in candidates if each in self.modules), None)

    def note_renamings(self) -> None:
        """Saving undoes only those that were used, and transformers never sees our keys."""
        for rule, ours in zip(self._conversions, self._rules, strict=True):
            if isinstance(rule, WeightRenaming) and ours.was_used():
                rule._was_used = True

    def worth_reporting(self, missing: set[str], unexpected: set[str]) -> tuple[set[str], set[str]]:
        """Less what the model's class says it can do without, and draft heads."""
        info = SimpleNamespace(missing_keys=missing, unexpected_keys=unexpected)
        self._model._adjust_missing_and_unexpected_keys(info)
        config = self._model.config.get_text_config()
        first = getattr(config, "num_hidden_layers", 0)
        count = max(getattr(config, name, None) or 0 for name in _DRAFT_LAYER_COUNTS)
        layers = "".join(rf"|layers\.{first + n}" for n in range(count))
        draft = re.compile(rf"(^|\.)(mtp\w*{layers})\.")
        return info.missing_keys, {key for key in info.unexpected_keys if not draft.search(key)}
