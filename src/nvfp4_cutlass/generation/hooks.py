"""Gives our CUDA graph to transformers' own generate() when it asks for a compiled call."""

import contextlib
import contextvars
import functools
import inspect
import threading
from collections.abc import Iterator
from typing import Any

from transformers import GenerationMixin, PreTrainedModel
from transformers.generation import utils as generation_utils

from ..nn.warmup import warmup
from ..tuning.models import KernelLayer
from . import refusals, sampling, speculation
from .decoding import Decoding
from .steps import Steps

_NEEDED = ("generate", "_valid_auto_compile_criteria", "get_compiled_call", "_apply")
_HOOKS = (*_NEEDED, "_get_logits_processor", "_get_candidate_generator", "init_continuous_batching")
_OLD_STOP_CHECK = ["device", "cache", "cache_is_returned", "is_assistant"]
_current = contextvars.ContextVar[Decoding | None]("decoding", default=None)


def optimize(model: Any) -> None:
    if hasattr(model, "get_base_model"):  # peft's wrapper calls its base model's generate.
        model = model.get_base_model()
    if not isinstance(model, PreTrainedModel) or not isinstance(model, GenerationMixin):
        raise TypeError(
            f"model must be a transformers model that can generate, got {type(model).__name__}"
        )
    if missing := [name for name in _NEEDED if not hasattr(type(model), name)]:
        refusals.warn(f"this version of transformers has no {missing[0]}")
    elif isinstance(hooks := getattr(model.generate, "__self__", None), Hooks):
        hooks.steps.drop_if_unfused()
    else:
        if "generate" in vars(model):
            refusals.warn("something else has replaced the model's generate")
            return
        Hooks(model).install()
    if any(isinstance(module, KernelLayer) for module in model.modules()):
        warmup(model)  # Otherwise a prompt of a new length could compile a kernel.


@functools.cache
def _let_the_host_run_ahead() -> None:
    """Makes our steps read the stop flag a step late, so that the GPU never waits for Python.

    Later releases of transformers do that for any compiled call. Earlier ones have the means, but
    use it only on Apple's GPUs.
    """
    check = getattr(generation_utils, "DeferredStopCheck", None)
    usual = getattr(check, "is_supported", None)
    if usual is None or [*inspect.signature(usual).parameters] != _OLD_STOP_CHECK:
        return

    def is_supported(device: Any, cache: Any, cache_is_returned: bool, is_assistant: bool) -> Any:
        decoding = _current.get()
        # A cache that the caller gets would have to be rolled back by the extra step.
        if decoding and decoding.uses_graph and not (cache_is_returned or is_assistant):
            return device.type == "cuda"
        return usual(device, cache, cache_is_returned, is_assistant)

    check.is_supported = staticmethod(is_supported)  # type: ignore[union-attr]


class Hooks:
    """Holds one model's steps. The methods that _HOOKS names override the model's own."""

    def __init__(self, model: Any) -> None:
        self.model, self.steps, self._lock = model, Steps(model), threading.Lock()

    def __getstate__(self) -> dict[str, Any]:
        return {"model": self.model}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Hooks.__init__(self, state["model"])

    def install(self) -> None:
        for name in _HOOKS:
            if hasattr(type(self.model), name):
                vars(self.model)[name] = getattr(self, name)

    def generate(self, *args: Any, **keywords: Any) -> Any:
        _let_the_host_run_ahead()
        decoding = Decoding(self.steps)
        with self._serving(decoding):
            result = type(self.model).generate(self.model, *args, **keywords)
        if decoding.config is None:
            decoding.fall_back(refusals.OTHER_LOOP)
        return result

    @contextlib.contextmanager
    def _serving(self, decoding: Decoding) -> Iterator[None]:
        with contextlib.ExitStack() as afterwards:
            if self._lock.acquire(blocking=False):
                afterwards.callback(self._lock.release)
                afterwards.callback(vars(self.model).pop, "_call_impl", None)
                afterwards.callback(decoding.finish)
            else:
                decoding.fall_back("another call of it is running on this model")
            afterwards.callback(_current.reset, _current.set(decoding))
            yield

    def _decoding(self) -> Decoding | None:
        decoding = _current.get()
        is_ours = decoding and decoding.steps is self.steps and decoding.uses_graph
        return decoding if is_ours else None

    def _valid_auto_compile_criteria(self, keywords: dict[str, Any], config: Any) -> Any:
        theirs = type(self.model)._valid_auto_compile_criteria(self.model, keywords, config)
        if decoding := self._decoding():
            decoding.consider(config, keywords, caller_compiles=theirs)
        return theirs or self._decoding() is not None

    def get_compiled_call(self, config: Any) -> Any:
        if (decoding := self._decoding()) and not decoding.speculates:
            sampling.merge_filters(decoding.processors)
        return decoding or type(self.model).get_compiled_call(self.model, config)

    def _get_logits_processor(self, *args: Any, **keywords: Any) -> Any:
        processors = type(self.model)._get_logits_processor(self.model, *args, **keywords)
        if decoding := self._decoding():
            decoding.processors = processors
        return processors

    def _get_candidate_generator(self, **keywords: Any) -> Any:
        """Takes over the model's call, as older loops for speculation ask for no compiled one."""
        self._valid_auto_compile_criteria(keywords["model_kwargs"], keywords["generation_config"])
        generator = type(self.model)._get_candidate_generator(self.model, **keywords)
        if decoding := self._decoding():
            decoding.speculates = True
            vars(self.model)["_call_impl"] = self._call_impl
            speculation.look_up_on_the_host(generator)
        return generator

    def _call_impl(self, *args: Any, **keywords: Any) -> Any:
        if (decoding := self._decoding()) and not args:
            return decoding(**keywords)
        return type(self.model)._call_impl(self.model, *args, **keywords)

    def init_continuous_batching(self, *args: Any, **keywords: Any) -> Any:
        reason = "continuous batching, as in generate_batch(), has a loop and a cache of its own"
        (self._decoding() or Decoding(self.steps)).fall_back(reason)
        return type(self.model).init_continuous_batching(self.model, *args, **keywords)

    def _apply(self, *args: Any, **keywords: Any) -> Any:
        """Drops the steps after .to() and the like, as they would keep the old weights alive."""
        model = type(self.model)._apply(self.model, *args, **keywords)
        self.steps.drop_if_outdated()
        return model
