"""generate() stays transformers'. It asks for a compiled call for new tokens, and gets ours."""

import contextvars
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from transformers import GenerationMixin, PreTrainedModel
from transformers.generation.configuration_utils import GenerationMode
from transformers.modeling_outputs import CausalLMOutputWithPast

from ..errors import PerformanceWarning
from ..nn.warmup import warmup
from ..tuning.models import KernelLayer
from . import cache as caches
from .joints import Joints
from .step import Step
from .trace import UnsupportedError, loose_tensors_of, weights_of

_HOOKS = ("generate", "_valid_auto_compile_criteria", "get_compiled_call", "_apply")
_KEPT_STEPS = 4
_ONE_AT_A_TIME = "only greedy search and sampling decode one token at a time"


def optimize(model: Any) -> None:
    if hasattr(model, "get_base_model"):  # peft's wrapper, which calls its base's generate
        model = model.get_base_model()
    if not isinstance(model, PreTrainedModel) or not isinstance(model, GenerationMixin):
        raise TypeError(
            f"model must be a transformers model that can generate, got {type(model).__name__}"
        )
    if missing := [name for name in _HOOKS if not hasattr(type(model), name)]:
        _explain(f"this version of transformers has no {missing[0]}")
    elif not isinstance(getattr(model.generate, "__self__", None), Hooks):
        if "generate" in vars(model):
            _explain("something else has replaced the model's generate")
            return
        hooks = Hooks(model)
        vars(model).update({name: getattr(hooks, name) for name in _HOOKS})
    if any(isinstance(module, KernelLayer) for module in model.modules()):
        warmup(model)  # or a prompt of a new length could compile a kernel


def _explain(reason: str) -> None:
    warnings.warn(f"generate() is not sped up, because {reason}", PerformanceWarning, stacklevel=2)


def _is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


def _refusal(model: Any, keywords: dict[str, Any], config: Any) -> str | None:
    devices = {tensor.device for tensor in weights_of(model)}
    if len(devices) > 1 or not _is_gpu(model.device):
        return f"the model is on {' and '.join(sorted(map(str, devices)))}, and not on one GPU"
    if config.get_generation_mode() not in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE):
        return _ONE_AT_A_TIME
    if config.output_attentions or config.output_hidden_states:
        return "it is asked for attentions or hidden states"
    if model.config.is_encoder_decoder or not model.is_backend_compatible():
        return f"{type(model).__name__} is not a decoder with transformers' attention interface"
    if reason := caches.refusal(keywords.get(_cache_name(keywords))):
        return reason
    for name, module in model.named_modules():
        if module.training:
            return f"{name or 'the model'} is in training mode; call model.eval()"
        hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
        if "forward" in vars(module):
            hooks.append(module.forward)
        # These two libraries' hooks collect hidden states, and move inputs between devices.
        owners = {getattr(getattr(h, "func", h), "__module__", "").split(".")[0] for h in hooks}
        if owners - {"transformers", "accelerate"}:
            return f"{name or 'the model'} has a hook, which a CUDA graph would skip"
    return None


def _cache_name(keywords: dict[str, Any]) -> str:
    return "past_key_values" if "past_key_values" in keywords else "cache"  # it was renamed


def _settings(model: Any) -> Iterator[object]:
    """All that a trace has fixed: addresses, and such plain values as which adapter is on."""
    yield from ((id(t), t.data_ptr(), t.dtype, t.shape) for t in weights_of(model))
    yield from ((t.dtype, t.shape) for t in loose_tensors_of(model))
    yield torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda")
    yield repr(vars(model.config.get_text_config(decoder=True)))
    for module in model.modules():
        yield type(module)
        for name, value in vars(module).items():
            if type(value) in (bool, int, float, str) or name == "activation":
                yield value
            elif type(value) in (list, dict) and name not in (
                "_modules",
                "_parameters",
                "_buffers",
            ):
                yield repr(value)


class Hooks:
    """Its methods named in _HOOKS stand before the model's own."""

    def __init__(self, model: Any) -> None:
        self.model, self._busy = model, threading.Lock()
        self._forget()

    def __getstate__(self) -> dict[str, Any]:
        return {"model": self.model}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Hooks.__init__(self, state["model"])

    def _forget(self) -> None:
        self.steps: dict[object, Step | str] = {}  # or why there is none
        self._settings: list[object] = []
        self.joints = Joints()

    def generate(self, *args: Any, **keywords: Any) -> Any:
        decoding = _Decoding(self)
        if keywords.get("assistant_model") is not None:
            decoding.give_up(_ONE_AT_A_TIME)
        elif not self._busy.acquire(blocking=False):
            decoding.give_up("another call of it is running on this model")
        is_ours, outer = not decoding.is_plain, _current.set(decoding)
        try:
            result = type(self.model).generate(self.model, *args, **keywords)
        finally:
            _current.reset(outer)
            try:
                decoding.hand_back_cache()
            finally:
                if is_ours:
                    self._busy.release()
        if decoding.config is None:
            decoding.give_up(_ONE_AT_A_TIME)
        return result

    def _decoding(self) -> "_Decoding | None":
        decoding = _current.get()
        return decoding if decoding and decoding.hooks is self and not decoding.is_plain else None

    def _valid_auto_compile_criteria(self, keywords: dict[str, Any], config: Any) -> Any:
        theirs = type(self.model)._valid_auto_compile_criteria(self.model, keywords, config)
        if decoding := self._decoding():
            decoding.config = config
            if theirs or config.disable_compile:  # the caller has chosen
                decoding.is_plain = True
            elif reason := _refusal(self.model, keywords, config):
                decoding.give_up(reason)
        return theirs or self._decoding() is not None

    def get_compiled_call(self, config: Any) -> Any:
        return self._decoding() or type(self.model).get_compiled_call(self.model, config)

    def _apply(self, *args: Any, **keywords: Any) -> Any:
        """Behind .to() and the like. A step would keep the old weights alive."""
        before = [*_settings(self.model)]
        model = type(self.model)._apply(self.model, *args, **keywords)
        if before != [*_settings(model)]:
            self._forget()
        return model

    def step_for(self, name: str, cache: Any, inputs: dict[str, Any], tokens: int) -> Step | str:
        if self._settings != [*_settings(self.model)]:
            self._forget()
        key = tuple(
            (n, (x.shape, x.dtype) if isinstance(x, torch.Tensor) else repr(x))
            for n, x in inputs.items()
        )
        step = self.steps.pop(key, None)
        if isinstance(step, Step) and step.room < tokens:
            step = None  # its memory is needed
        if step is None:
            while len(self.steps) >= _KEPT_STEPS:
                del self.steps[next(iter(self.steps))]
            step = self._new_step(name, cache, inputs, tokens)
            self._settings = [*_settings(self.model)]  # fusing moves weights
        self.steps[key] = step
        return step

    def _new_step(self, name: str, cache: Any, inputs: dict[str, Any], tokens: int) -> Step | str:
        try:
            with torch.inference_mode(False), torch.no_grad():  # later calls may be in either mode
                room = caches.room_for(cache, tokens)
                return Step(self.model, name, cache, inputs, room, self.joints)
        except UnsupportedError as error:
            return str(error)
        except Exception as error:  # the model's code, under a tracer and a compiler
            cause = str(error).strip().partition("\n")[0]
            return f"its step could not be captured: {type(error).__name__}: {cause}"


class _Decoding:
    """The model's calls in one generate(). Any may be plain, since the cache is kept current."""

    def __init__(self, hooks: Hooks) -> None:
        self.hooks, self.is_plain = hooks, False
        self.config: Any = None
        self._step: Step | None = None
        self._borrower: Callable[[], Any] = lambda: None

    def give_up(self, reason: str) -> None:
        if not self.is_plain:
            self.is_plain = True
            _explain(reason)

    def hand_back_cache(self) -> None:
        if (cache := self._borrower()) is not None:
            caches.give_own_copies(cache)
        self._step, self._borrower = None, lambda: None

    def __call__(self, **keywords: Any) -> Any:
        name, inputs = _cache_name(keywords), dict(keywords)
        cache, mask = inputs.pop(name), inputs.pop("attention_mask", None)
        length, ids = cache.get_seq_length(), inputs.get("input_ids")
        is_token = length > 0 and ids is not None and ids.shape[1] == 1  # else part of a prompt
        if not is_token or (self._step and self._step.room <= length):
            self.hand_back_cache()
        if is_token and not self._step and not self.is_plain:
            self._begin(name, cache, inputs, mask)
        if not self._step:
            return self.hooks.model(**keywords)
        logits = self._step(inputs, mask, length)
        self._step.cache.lend_to(cache, length + 1)
        return CausalLMOutputWithPast(logits=logits, **{name: cache})

    def _begin(self, name: str, cache: Any, inputs: dict[str, Any], mask: Any) -> None:
        length = cache.get_seq_length()
        if reason := caches.refusal(cache) or _input_refusal(inputs, mask, length):
            return self.give_up(reason)
        tokens = max(length + 1, getattr(self.config, "max_cache_len", None) or 0)
        step = self.hooks.step_for(name, cache, inputs, tokens)
        if isinstance(step, str):
            return self.give_up(step)
        self.hooks.joints.refresh()
        step.begin(self.hooks.model, cache)
        self._step, self._borrower = step, weakref.ref(cache)


def _input_refusal(inputs: dict[str, Any], mask: Any, length: int) -> str | None:
    if mask is not None and getattr(mask, "shape", ())[1:] != (length + 1,):
        return "its attention mask is not [batch, tokens]"
    for name, value in inputs.items():
        is_tensor = isinstance(value, torch.Tensor)
        if value.shape[-1:] != (1,) if is_tensor else not isinstance(value, int | str | None):
            return f"each step takes {name}"
    return None


_current = contextvars.ContextVar[_Decoding | None]("decoding", default=None)
