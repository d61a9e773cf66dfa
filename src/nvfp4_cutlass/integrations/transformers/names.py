"""Maps a checkpoint's names to a transformers model's and back, by transformers' own rules."""

import copy
import re
from collections.abc import Container, Iterable, Mapping, Sequence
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

from ...checkpoint.draft import DraftNames

SKIPPED_KEY = "nvfp4_cutlass.reads.this"
_EXPERT_NAMES = (
    {"gate": "gate_proj", "up": "up_proj", "down": "down_proj"},
    {"gate": "w1", "up": "w3", "down": "w2"},
    {"gate": "fc1", "up": "fc3", "down": "fc2"},
)
# These steps of a converter move a matrix's rows whole, unless they are given another axis.
_ROW_STEPS = ("Concatenate", "Chunk", "Split", "Interleave", "PermuteForRope")


def moves_whole_rows(converter: WeightConverter) -> bool:
    steps = converter.operations
    return all(type(s).__name__ in _ROW_STEPS and getattr(s, "dim", 0) == 0 for s in steps)


def _only_joins(converter: WeightConverter) -> bool:
    steps = [type(step).__name__ for step in converter.operations]
    return steps == ["Concatenate"] and moves_whole_rows(converter)


class KeyFilter(WeightRenaming):
    """Keeps transformers from reading the keys that are ours, or that nothing needs."""

    def __init__(self, keys: Container[str], aliases: dict[str, str]) -> None:
        super().__init__(SKIPPED_KEY, SKIPPED_KEY)
        self._keys, self._aliases = keys, aliases

    def rename_source_key(self, source_key: str) -> tuple[str, None]:
        if source_key in self._keys:
            return SKIPPED_KEY, None
        return self._aliases.get(source_key, source_key), None


class Names:
    def __init__(self, model: Any, conversions: list[Any]) -> None:
        self._model, self._conversions = model, conversions
        self.tensors = model.state_dict()
        self.modules = dict(model.named_modules(remove_duplicate=False))
        # The rules are copied, since some have state.
        self._rules = copy.deepcopy(conversions)
        self._renamings = [rule for rule in self._rules if isinstance(rule, WeightRenaming)]
        self._converters = [rule for rule in self._rules if isinstance(rule, WeightConverter)]
        self._by_pattern = {p: rule for rule in self._converters for p in rule.source_patterns}

    def renamed(self, key: str) -> str:
        return rename_source_key(key, self._renamings, [])[0]

    def converted(self, renamed: str) -> tuple[str, Any]:
        """Returns the model's key for a renamed one, and any converter that reshapes its tensor."""
        prefix = self._model.base_model_prefix
        key, pattern = rename_source_key(renamed, [], self._converters, prefix, self.tensors)
        return key, self._by_pattern.get(pattern or "")

    def targets(self, key: str) -> tuple[list[str], bool]:
        """Returns the keys that transformers loads a tensor into, and whether it is unchanged."""
        target, converter = self.converted(self.renamed(key))
        if target not in self.tensors and key in self.tensors:
            return [key], True
        if converter is None:
            return [target], True
        patterns = converter.target_patterns
        return [target.replace(patterns[0], pattern) for pattern in patterns], False

    def row_order(
        self, target: str, heights: Mapping[str, int]
    ) -> tuple[list[str], torch.Tensor | None]:
        """Returns how transformers makes the matrix `target` from stored ones of these heights.

        That is the order in which to join their keys, and the rows to take of the result, or None
        for all of them. transformers' own converter finds the rows, given their numbers as values.
        """
        first, rule = self.converted(self.renamed(next(iter(heights))))
        converter = copy.deepcopy(rule)
        patterns = {key: converter.rename_source_key(self.renamed(key))[1] for key in heights}
        keys = sorted(heights, key=lambda key: converter.source_patterns.index(patterns[key]))
        if _only_joins(converter):
            return keys, None
        numbers = torch.arange(sum(heights.values()), device="cpu")[:, None]
        for key, own in zip(keys, numbers.split([heights[key] for key in keys]), strict=True):
            converter.add_tensor(first, key, patterns[key], own)
        try:
            rows = converter.convert(first, model=self._model, config=self._model.config)[target]
        except (RuntimeError, KeyError) as error:
            raise ValueError(f"its shape contradicts config.json: {error}") from None
        return keys, rows.flatten()

    def transposed_squares(self, shapes: Mapping[str, Sequence[int]]) -> list[str]:
        """Returns the keys of square stacked experts that are stored as [experts, inputs, outputs].

        transformers turns such a tensor only if its shape is wrong, which a square's never is. The
        other projection of the same experts is not square, and so shows their order.
        """
        turned, square = set(), {}
        for key, shape in shapes.items():
            if len(shape) != 3:
                continue
            target, converter = self.converted(self.renamed(key))
            steps = converter.operations if converter and target in self.tensors else ()
            if any(getattr(step, "check_dims", False) for step in steps):
                owner = target.rpartition(".")[0]
                if shape[1] == shape[2]:
                    square[key] = owner
                elif shape != self.tensors[target].shape:
                    turned.add(owner)
        return [key for key, owner in square.items() if owner in turned]

    def module(self, name: str) -> str | None:
        """Returns the module's name in the model, adding or removing the base model's prefix."""
        prefix = f"{self._model.base_model_prefix}."
        candidates = (name, prefix + name, name.removeprefix(prefix))
        return next((each for each in candidates if each in self.modules), None)

    def is_near_a_module(self, key: str) -> bool:
        """Returns whether the key lies in one of the model's modules or stacks of layers."""
        stack = re.match(r"(.*?)\.\d+\.", key)
        return bool(self.module(stack[1] if stack else key.rpartition(".")[0]))

    def channels_near(self, key: str) -> set[int]:
        """Returns the sizes of the matrices in the innermost module that the key lies within."""
        name = None
        while name is None:
            key = key.rpartition(".")[0]
            name = self.module(key)
        return {size for each in self.modules[name].parameters() for size in each.shape[-2:]}

    def note_renamings(self) -> None:
        """Marks the renamings that our keys needed as used, since saving undoes only used ones."""
        for rule, ours in zip(self._conversions, self._rules, strict=True):
            if isinstance(rule, WeightRenaming) and ours.was_used():
                rule._was_used = True

    def reportable_keys(self, missing: set[str], unexpected: set[str]) -> tuple[set[str], set[str]]:
        """Returns both sets without draft heads and the keys that the model's class ignores."""
        info = SimpleNamespace(missing_keys=missing, unexpected_keys=unexpected)
        self._model._adjust_missing_and_unexpected_keys(info)
        draft = DraftNames(self._model.config.get_text_config())
        return info.missing_keys, {key for key in info.unexpected_keys if not draft.head_of(key)}


class StoredNames:
    """Gives the names that a model's layers have in a checkpoint, which is where servers look."""

    def __init__(self, model: Any) -> None:
        known = get_model_conversion_mapping(model, add_legacy=False)
        used = getattr(model, "_weight_conversions", None)
        if used is None:  # It was never loaded, and transformers would save it like this.
            used = [rule for rule in known if not isinstance(rule, PrefixChange)]
        self._model, self._used = model, used
        renamings = [rule for rule in used if isinstance(rule, WeightRenaming)]
        self._renamings: list[Any] = [rule.reverse_transform() for rule in reversed(renamings)]
        self._converters = [rule for rule in known if isinstance(rule, WeightConverter)]
        sources = " ".join(p for rule in self._converters for p in rule.source_patterns)
        spelled = (own for own in _EXPERT_NAMES if re.search(rf"\*\\?\.{own['down']}\b", sources))
        self._expert_names = next(spelled, _EXPERT_NAMES[0])

    def layer(self, name: str) -> str:
        return rename_source_key(f"{name}.weight", self._renamings, [])[0].removesuffix(".weight")

    def expert(self, owner: str, number: int, side: str) -> str:
        return self.layer(f"{owner}.{number}.{self._expert_names[side]}")

    def stored_rows(self, name: str, rows: int) -> dict[str, slice]:
        """Returns the stored layers that make up a layer with this many rows, and the rows of each.

        There are several where transformers joins equal parts as it loads them.
        """
        for joining in filter(_joins_named_parts, self._converters):
            reverse = joining.reverse_transform()
            key, pattern = reverse.rename_source_key(f"{name}.weight")
            if pattern is not None:
                first, height = reverse.target_patterns[0], rows // len(reverse.target_patterns)
                keys = [key.replace(first, each) for each in reverse.target_patterns]
                return {
                    self.layer(each.removesuffix(".weight")): slice(n * height, (n + 1) * height)
                    for n, each in enumerate(keys)
                }
        return {self.layer(name): slice(None)}

    def is_converted(self, name: str) -> bool:
        """Returns whether the model's checkpoints hold this layer's weight in another form."""
        is_made = any(_makes_any(rule, [f"{name}.weight"]) for rule in self._converters)
        return is_made or self.is_rearranged_in_loading(name)

    def is_rearranged_in_loading(self, name: str) -> bool:
        return rename_source_key(f"{name}.weight", [], self._converters)[1] is not None

    def rules_that_spare(self, quantized: Iterable[str]) -> list[Any]:
        """Returns the rules to undo in saving, without those that would convert these layers."""
        keys = [f"{name}.weight" for name in quantized]
        return [r for r in self._used if isinstance(r, WeightRenaming) or not _makes_any(r, keys)]

    def floats(
        self, state: dict[str, torch.Tensor], quantized: Iterable[str]
    ) -> dict[str, torch.Tensor]:
        """Returns the tensors as transformers saves them, but never joined to a quantized one."""
        quantized, plain = list(quantized), copy.copy(self._model)
        keys = [f"{name}.weight" for name in quantized]
        # Float layers are stored in the same parts as stored_rows gives their quantized siblings.
        joining = [r for r in self._converters if _joins_named_parts(r) and _makes_any(r, keys)]
        plain._weight_conversions = [*self.rules_that_spare(quantized), *joining]
        for key in plain._keys_to_ignore_on_save or ():
            state.pop(key, None)
        return revert_weight_conversion(plain, remove_tied_weights_from_state_dict(state, plain))  # type: ignore[no-any-return]


def _joins_named_parts(converter: WeightConverter) -> bool:
    """Returns whether it joins the weights of several layers, as it may gate_proj and up_proj."""
    patterns = converter.source_patterns
    are_layers = len(patterns) > 1 and all(each.endswith(".weight") for each in patterns)
    return are_layers and _only_joins(converter)


def _makes_any(converter: WeightConverter, keys: list[str]) -> bool:
    reverse = converter.reverse_transform()
    return any(reverse.rename_source_key(key)[1] is not None for key in keys)
