"""From a checkpoint's names to a transformers model's and back, by transformers' own rules."""

import copy
import re
from collections.abc import Container, Iterable
from types import SimpleNamespace
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    PrefixChange,
    WeightConverter,
    WeightRenaming,
    rename_source_key,
    revert_weight_conversion,
)
from transformers.modeling_utils import remove_tied_weights_from_state_dict

DIVERTED = "nvfp4_cutlass.reads.this"
_DRAFT_LAYER_COUNTS = ("num_nextn_predict_layers", "num_mtp_modules", "mtp_num_hidden_layers")
_EXPERT_NAMES = (
    {"gate": "gate_proj", "up": "up_proj", "down": "down_proj"},
    {"gate": "w1", "up": "w3", "down": "w2"},
    {"gate": "fc1", "up": "fc3", "down": "fc2"},
)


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


class StoredNames:
    """The names that a model's layers have in a checkpoint, which is where servers look."""

    def __init__(self, model: Any) -> None:
        known = get_model_conversion_mapping(model, add_legacy=False)
        used = getattr(model, "_weight_conversions", None)
        if used is None:  # it was never loaded, and transformers would save it like this
            used = [rule for rule in known if not isinstance(rule, PrefixChange)]
        self._model, self._used = model, used
        self._renamings: list[Any] = [
            r.reverse_transform() for r in used[::-1] if isinstance(r, WeightRenaming)
        ]
        self._converters = [rule for rule in known if isinstance(rule, WeightConverter)]
        sources = " ".join(p for rule in self._converters for p in rule.source_patterns)
        spelled = (own for own in _EXPERT_NAMES if re.search(rf"\*\\?\.{own['down']}\b", sources))
        self._expert_names = next(spelled, _EXPERT_NAMES[0])

    def layer(self, name: str) -> str:
        return rename_source_key(f"{name}.weight", self._renamings, [])[0].removesuffix(".weight")

    def expert(self, owner: str, number: int, side: str) -> str:
        return self.layer(f"{owner}.{number}.{self._expert_names[side]}")

    def is_rearranged_in_loading(self, name: str) -> bool:
        return rename_source_key(f"{name}.weight", [], self._converters)[1] is not None

    def floats(
        self, state: dict[str, torch.Tensor], quantized: Iterable[str]
    ) -> dict[str, torch.Tensor]:
        """As transformers would save them, but apart where it would join one to a quantized one."""
        keys, plain = [f"{name}.weight" for name in quantized], copy.copy(self._model)
        plain._weight_conversions = [
            rule
            for rule in self._used
            if isinstance(rule, WeightRenaming) or not _makes_any(rule, keys)
        ]
        for key in plain._keys_to_ignore_on_save or ():
            state.pop(key, None)
        return revert_weight_conversion(plain, remove_tied_weights_from_state_dict(state, plain))  # type: ignore[no-any-return]


def _makes_any(converter: WeightConverter, keys: list[str]) -> bool:
    reverse = converter.reverse_transform()
    return any(reverse.rename_source_key(key)[1] is not None for key in keys)
