"""Places a checkpoint's tensors in a transformers model, by that library's renamings."""

import functools
import re
from collections.abc import Mapping
from typing import Any

import torch
from transformers.core_model_loading import dot_natural_key
from transformers.utils.logging import tqdm

from ...checkpoint.files import Checkpoint
from ...checkpoint.refusals import some_of
from ...checkpoint.statistics import is_calibration, warn_of_cache_calibration
from ...checkpoint.stored_experts import parse
from ...checkpoint.survey import Stored, is_loader_guard, survey
from .. import placement
from ..sites import DenseSite
from .expert_modules import ExpertsSite, is_experts
from .names import SKIPPED_KEY, KeyFilter, Names, moves_whole_rows

# transformers may apply these steps to experts as it loads them, and we do the same ourselves.
_STACKING_STEPS = {"MergeModulelist", "Concatenate", "Transpose"}
# llm-compressor gives Mixtral's experts the names that other models' have.
_MIXTRAL_NAMES = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}
_EXPERT_SIDE = re.compile(r"(?<=\d\.)\w+(?=\.weight$)")


class Placement(placement.Placement):
    def __init__(
        self, model: Any, checkpoint: Checkpoint, conversions: list[Any], needs_fp4: bool = True
    ) -> None:
        self._model, self._names, self._needs_fp4 = model, Names(model, conversions), needs_fp4
        self._skipped: set[str] = set()  # transformers must not read these stored keys.
        self._aliases: dict[str, str] = {}
        super().__init__(checkpoint, survey(checkpoint), self._names.tensors, needs_fp4)
        self._names.note_renamings()

    def _place_all(self, weights: list[Stored]) -> None:
        owners = {key: stored for stored in weights for key in stored.keys.values()}
        entries, unused = self._checkpoint.entries, []
        for key in sorted(entries, key=dot_natural_key):  # Some renamings rely on this order.
            if key in owners:
                if key == owners[key].keys[owners[key].main_part]:
                    self._place_weight(owners[key])
            elif is_loader_guard(entries[key]) or not self._place_float(key):
                unused.append(key)
        self._skipped.update(unused, *self._unplaced.values())
        warn_of_cache_calibration(self._checkpoint, unused)
        self._share_tied_weights()
        if self._needs_fp4:
            self._check_float_experts()

    def _place_float(self, key: str) -> bool:
        """Returns False for calibration, which has no place in the model and needs none."""
        names, shape = self._names, self._checkpoint.entries[key].shape
        targets, is_unchanged = names.targets(key)
        if targets[0] not in names.tensors:
            if is_calibration(key) and is_calibration(key, shape, names.channels_near(targets[0])):
                return False
            alias = _EXPERT_SIDE.sub(lambda side: _MIXTRAL_NAMES.get(side[0], side[0]), key)
            if alias == key or names.targets(alias)[0][0] not in names.tensors:
                self._unplaced.setdefault(targets[0], []).append(key)
                return True
            self._aliases[key], (targets, is_unchanged) = alias, names.targets(alias)
        self._provided.update(targets)
        if is_unchanged:
            self._provide(targets[0], shape)
        return True

    def _place_weight(self, stored: Stored) -> None:
        names, keys = self._names, dict(stored.keys)
        usual_key = _float_key(stored)
        renamed = names.renamed(usual_key)
        converted, converter = names.converted(renamed)
        if stored.data_part in ("weight_data", "weight_fp8"):  # Our own saves convert nothing.
            converted, converter = renamed, None
        steps = {type(step).__name__ for step in converter.operations} if converter else set()
        path = renamed.removesuffix(".weight")
        owner, slot = parse(path) or ("", None)
        if converter:
            owner = converted.removesuffix(".weight").rpartition(".")[0]
        owner = names.module(owner) or ""
        name = names.module(converted.removesuffix(".weight")) or names.module(stored.name)
        if slot and is_experts(names.modules[owner]) and steps <= _STACKING_STEPS:
            site = self._sites.get(owner) or ExpertsSite(self._model, owner)
            assert isinstance(site, ExpertsSite)
            site.add(slot, stored)
            self._sites[owner] = site
        elif modules := self._dense_modules(usual_key, name, converter):
            for each in modules:
                order = functools.partial(self._row_order, f"{each}.weight") if converter else None
                site = self._sites.setdefault(each, DenseSite(self._model, each, order))
                site.weights.append(stored)
            if "bias" in keys:  # transformers casts and places it like any float tensor.
                self._place_float(keys.pop("bias"))
        elif converted in names.tensors or name:
            self._provided.update(names.targets(usual_key)[0])  # Do not report it as missing too.
            reason = f"transformers rearranges it ({', '.join(sorted(steps))})"
            self._refusals.add_layer(
                stored.where,
                f"it is quantized, but {reason if steps else 'is not the one weight of a module'}, "
                "which is not supported",
            )
        else:
            self._unplaced.setdefault(converted, []).extend(keys.values())
        self._skipped.update(keys.values())

    def _dense_modules(self, key: str, name: str | None, converter: Any) -> list[str]:
        """Returns the modules whose weights take whole rows of this stored matrix, if any do."""
        if converter is None:
            return [name] if name and name not in self._sites else []
        targets = self._names.targets(key)[0]
        are_weights = all(t.endswith(".weight") and t in self._names.tensors for t in targets)
        if not are_weights or not moves_whole_rows(converter):
            return []
        modules = [target.removesuffix(".weight") for target in targets]
        sites = [self._sites[each] for each in modules if each in self._sites]
        are_joinable = all(isinstance(site, DenseSite) and site.row_order for site in sites)
        return modules if are_joinable else []

    def _row_order(
        self, target: str, heights: Mapping[Stored, int]
    ) -> tuple[list[Stored], torch.Tensor | None]:
        by_key = {_float_key(stored): stored for stored in heights}
        keys, rows = self._names.row_order(target, {k: heights[s] for k, s in by_key.items()})
        return [by_key[key] for key in keys], rows

    def _share_tied_weights(self) -> None:
        """Gives the member of a tied pair that is not stored the other's quantized weight."""
        tied = self._model.all_tied_weights_keys
        for pair in list(tied.items()):
            modules = [key.removesuffix(".weight") for key in pair]
            placed = map(self._sites.get, modules)
            if not (sites := [site for site in placed if isinstance(site, DenseSite)]):
                continue
            for key, name in zip(pair, modules, strict=True):
                if name not in self._sites and key not in self._provided:
                    self._sites[name] = DenseSite(self._model, name, sites[0].row_order)
                    self._sites[name].weights += sites[0].weights
            del tied[pair[0]]
            self._model.config.tie_word_embeddings = False
            self._model.config.get_text_config().tie_word_embeddings = False

    def _reportable(self, covered: set[str]) -> tuple[set[str], set[str]]:
        tied = self._model.all_tied_weights_keys
        covered |= {source for target, source in tied.items() if target in covered}
        covered |= {target for target, source in tied.items() if source in covered}
        uncovered = self._names.tensors.keys() - covered
        missing, unexpected = self._names.reportable_keys(uncovered, set(self._unplaced))
        if type(self._model).__name__ not in (self._model.config.architectures or ()):
            # Another class was asked for, which may do without a head or a vision tower.
            unexpected = {key for key in unexpected if self._names.is_near_a_module(key)}
        return missing, unexpected

    def _check_float_experts(self) -> None:
        """Refuses square float experts that transformers should transpose, but will not."""
        entries = self._checkpoint.entries
        shapes = {key: entry.shape for key, entry in entries.items() if key not in self._skipped}
        if misread := self._names.transposed_squares(shapes):
            self._refusals.add(
                "it has square float experts that are stored transposed, and transformers would "
                f"not turn them. Store them as [experts, outputs, inputs]: {some_of(misread)}"
            )

    def key_filter(self) -> KeyFilter:
        ignored = self._model._keys_to_ignore_on_load_unexpected or ()
        self._model._keys_to_ignore_on_load_unexpected = {*ignored, re.escape(SKIPPED_KEY)}
        return KeyFilter(self._skipped, self._aliases)

    def fill(self, activations: str, progress: Any = tqdm) -> None:
        super().fill(activations, progress)


def _float_key(stored: Stored) -> str:
    """Returns the key that the weight would have if it were stored in floats."""
    is_module = stored.keys[stored.main_part].startswith(f"{stored.name}.")
    return f"{stored.name}.weight" if is_module else stored.name
