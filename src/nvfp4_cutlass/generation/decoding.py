"""Serves the steps of one generate(). Its cache is kept current, so any step can run plainly."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from transformers.modeling_outputs import CausalLMOutputWithPast

from . import cache_layers, refusals, speculation
from .cache import FixedCache
from .refusals import UnsupportedError
from .steps import Steps, padded


class Decoding:
    def __init__(self, steps: Steps) -> None:
        self.steps, self.uses_graph, self.speculates = steps, True, False
        self.config: Any = None
        self.processors: list[Any] = []  # This is the very list that generate() applies.
        self._fixed: FixedCache | None = None
        self._shared: Callable[[], Any] = lambda: None
        self._has_prompt, self._calls_without_cache = False, 0

    def consider(self, config: Any, keywords: dict[str, Any], caller_compiles: bool) -> None:
        """Decides whether a generate() with these settings can use a graph."""
        self.config = config
        if caller_compiles or config.disable_compile:  # The caller has chosen how to compile.
            self.uses_graph = False
            return
        cache = keywords.get(cache_layers.keyword_in(keywords))
        if reason := refusals.of_model(self.steps.model, config) or cache_layers.refusal(cache):
            self.fall_back(reason)

    def fall_back(self, reason: str) -> None:
        if self.uses_graph:
            self.uses_graph = False
            refusals.warn(reason)

    def finish(self) -> None:
        self._release_cache()
        self.steps.trim()

    def _release_cache(self) -> None:
        if self._fixed and (cache := self._shared()) is not None:
            self._fixed.stop_sharing(cache)
            speculation.restore_crop(cache)
        self._fixed = None

    def __call__(self, **keywords: Any) -> Any:
        name, inputs, model = cache_layers.keyword_in(keywords), dict(keywords), self.steps.model
        cache, mask = inputs.pop(name, None), inputs.pop("attention_mask", None)
        inputs["return_dict"] = True
        if self.uses_graph and self._is_step(cache, inputs.get("input_ids")):
            try:
                logits = self._step(name, cache, inputs, mask)
            except UnsupportedError as error:
                self.fall_back(str(error))
            else:
                return CausalLMOutputWithPast(logits=logits, **{name: cache})
        self._release_cache()
        # During speculation, calling the model would lead back here.
        return type(model)._call_impl(model, **keywords) if self.speculates else model(**keywords)

    def _is_step(self, cache: Any, ids: torch.Tensor | None) -> bool:
        """Returns whether a call is for new tokens, and not for a prompt or a chunk of one."""
        had_prompt, self._has_prompt = self._has_prompt, True
        if cache is None:  # Phi-3 reads its whole text again when its rotary scaling switches.
            self._calls_without_cache += 1
            if self._calls_without_cache > 1:
                self.fall_back("the model drops its cache at each token")
        if cache is None or ids is None or (self.speculates and not had_prompt):
            return False
        return self.speculates or (ids.shape[1] == 1 and cache_layers.length_of(cache) > 0)

    def _step(self, name: str, cache: Any, inputs: dict[str, Any], mask: Any) -> Any:
        (batch, count), length = inputs["input_ids"].shape, cache_layers.length_of(cache)
        if reason := refusals.of_inputs(inputs, mask, length + count):
            raise UnsupportedError(reason)
        if self._fixed and not (self._shared() is cache and self._fixed.fits(cache, padded(count))):
            self._release_cache()
        if not self._fixed:
            if reason := cache_layers.refusal(cache) or cache_layers.content_refusal(cache):
                raise UnsupportedError(reason)
            reserved = getattr(self.config, "max_cache_len", None) or 0
            self._fixed = self.steps.begin(cache, batch, padded(count), reserved)
            self._shared = weakref.ref(cache)
            if self.speculates:
                speculation.crop_by_numbers(cache)
        self._fixed.prepare(cache, mask, count, padded(count))
        logits = self.steps.run(self._fixed, name, cache, inputs)
        self._fixed.share_with(cache, length, count)
        return logits
