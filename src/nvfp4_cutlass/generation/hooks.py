"""Gives our CUDA graph to transformers' own generate() when it asks for a compiled call."""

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
from .decode_graph import DecodeGraph
from .joined_weights import JoinedWeights
from .trace import MODULE_TABLES, UnsupportedError, attribute_tensors_of, weights_of

_HOOKS = ("generate", "_valid_auto_compile_criteria", "get_compiled_call", "_apply")
_KEPT_GRAPHS = 4
_ONE_AT_A_TIME = "only greedy search and sampling decode one token at a time"
_Attempt = DecodeGraph | str  # A string says why no graph could be captured.


def optimize(model: Any) -> None:
    if hasattr(model, "get_base_model"):  # peft's wrapper calls its base model's generate.
        model = model.get_base_model()
    if not isinstance(model, PreTrainedModel) or not isinstance(model, GenerationMixin):
        raise TypeError(
            f"model must be a transformers model that can generate, got {type(model).__name__}"
        )
    if missing := [name for name in _HOOKS if not hasattr(type(model), name)]:
        _warn(f"this version of transformers has no {missing[0]}")
    elif not isinstance(getattr(model.generate, "__self__", None), Hooks):
        if "generate" in vars(model):
            _warn("something else has replaced the model's generate")
            return
        hooks = Hooks(model)
        vars(model).update({name: getattr(hooks, name) for name in _HOOKS})
    if any(isinstance(module, KernelLayer) for module in model.modules()):
        warmup(model)  # Otherwise a prompt of a new length could compile a kernel.


def _warn(reason: str) -> None:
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
        # Hooks from these two libraries only collect hidden states or move inputs between devices.
        owners = {getattr(getattr(h, "func", h), "__module__", "").split(".")[0] for h in hooks}
        if owners - {"transformers", "accelerate"}:
            return f"{name or 'the model'} has a hook, which a CUDA graph would skip"
    return None


def _cache_name(keywords: dict[str, Any]) -> str:
    return "past_key_values" if "past_key_values" in keywords else "cache"  # It was renamed.


def _fingerprint(model: Any) -> Iterator[object]:
    """Yields all that a trace treats as constant, such as addresses and which adapter is on."""
    yield from ((id(t), t.data_ptr(), t.dtype, t.shape) for t in weights_of(model))
    yield from ((t.dtype, t.shape) for t in attribute_tensors_of(model))
    yield torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda")
    yield repr(vars(model.config.get_text_config(decoder=True)))
    for module in model.modules():
        yield type(module)
        for name, value in vars(module).items():
            if type(value) in (bool, int, float, str) or name == "activation":
                yield value
            elif type(value) in (list, dict) and name not in MODULE_TABLES:
                yield repr(value)


class Hooks:
    """Holds one model's graphs. The methods that _HOOKS names override the model's own."""

    def __init__(self, model: Any) -> None:
        self.model, self._lock = model, threading.Lock()
        self._reset()

    def __getstate__(self) -> dict[str, Any]:
        return {"model": self.model}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Hooks.__init__(self, state["model"])

    def _reset(self) -> None:
        self.graphs: dict[object, _Attempt] = {}
        self._last_fingerprint: list[object] = []
        self.joined = JoinedWeights()

    def generate(self, *args: Any, **keywords: Any) -> Any:
        decoding = _Decoding(self)
        if keywords.get("assistant_model") is not None:
            decoding.fall_back(_ONE_AT_A_TIME)
        elif not self._lock.acquire(blocking=False):
            decoding.fall_back("another call of it is running on this model")
        holds_lock, outer = decoding.uses_graph, _current.set(decoding)
        try:
            result = type(self.model).generate(self.model, *args, **keywords)
        finally:
            _current.reset(outer)
            try:
                decoding.release_cache()
            finally:
                if holds_lock:
                    self._lock.release()
        if decoding.config is None:
            decoding.fall_back(_ONE_AT_A_TIME)
        return result

    def _decoding(self) -> "_Decoding | None":
        decoding = _current.get()
        return decoding if decoding and decoding.hooks is self and decoding.uses_graph else None

    def _valid_auto_compile_criteria(self, keywords: dict[str, Any], config: Any) -> Any:
        theirs = type(self.model)._valid_auto_compile_criteria(self.model, keywords, config)
        if decoding := self._decoding():
            decoding.config = config
            if theirs or config.disable_compile:  # The caller has chosen how to compile.
                decoding.uses_graph = False
            elif reason := _refusal(self.model, keywords, config):
                decoding.fall_back(reason)
        return theirs or self._decoding() is not None

    def get_compiled_call(self, config: Any) -> Any:
        return self._decoding() or type(self.model).get_compiled_call(self.model, config)

    def _apply(self, *args: Any, **keywords: Any) -> Any:
        """Drops the graphs after .to() and the like, as they would keep the old weights alive."""
        before = [*_fingerprint(self.model)]
        model = type(self.model)._apply(self.model, *args, **keywords)
        if before != [*_fingerprint(model)]:
            self._reset()
        return model

    def graph_for(self, name: str, cache: Any, inputs: dict[str, Any], tokens: int) -> _Attempt:
        if self._last_fingerprint != [*_fingerprint(self.model)]:
            self._reset()
        key = tuple(
            (n, (x.shape, x.dtype) if isinstance(x, torch.Tensor) else repr(x))
            for n, x in inputs.items()
        )
        graph = self.graphs.pop(key, None)
        if isinstance(graph, DecodeGraph) and graph.capacity < tokens:
            graph = None  # This frees its memory for a larger one.
        if graph is None:
            while len(self.graphs) >= _KEPT_GRAPHS:
                del self.graphs[next(iter(self.graphs))]
            graph = self._capture(name, cache, inputs, tokens)
            self._last_fingerprint = [*_fingerprint(self.model)]  # Fusing has moved weights.
        self.graphs[key] = graph
        return graph

    def _capture(self, name: str, cache: Any, inputs: dict[str, Any], tokens: int) -> _Attempt:
        try:
            with torch.inference_mode(False), torch.no_grad():  # Later calls may be in either mode.
                capacity = caches.capacity_for(cache, tokens)
                return DecodeGraph(self.model, name, cache, inputs, capacity, self.joined)
        except UnsupportedError as error:
            return str(error)
        except Exception as error:  # A model's code may raise anything under the tracer.
            cause = str(error).strip().partition("\n")[0]
            return f"its step could not be captured: {type(error).__name__}: {cause}"


class _Decoding:
    """Serves one generate(). The cache is kept current, so any token can run without the graph."""

    def __init__(self, hooks: Hooks) -> None:
        self.hooks, self.uses_graph = hooks, True
        self.config: Any = None
        self._graph: DecodeGraph | None = None
        self._shared_cache: Callable[[], Any] = lambda: None

    def fall_back(self, reason: str) -> None:
        if self.uses_graph:
            self.uses_graph = False
            _warn(reason)

    def release_cache(self) -> None:
        if (cache := self._shared_cache()) is not None:
            caches.stop_sharing(cache)
        self._graph, self._shared_cache = None, lambda: None

    def __call__(self, **keywords: Any) -> Any:
        name, inputs = _cache_name(keywords), dict(keywords)
        cache, mask = inputs.pop(name), inputs.pop("attention_mask", None)
        length, ids = cache.get_seq_length(), inputs.get("input_ids")
        is_token = length > 0 and ids is not None and ids.shape[1] == 1  # It is not a prompt.
        if not is_token or (self._graph and self._graph.capacity <= length):
            self.release_cache()
        if is_token and not self._graph and self.uses_graph:
            self._begin(name, cache, inputs, mask)
        if not self._graph:
            return self.hooks.model(**keywords)
        logits = self._graph(inputs, mask, length)
        self._graph.cache.share_with(cache, length + 1)
        return CausalLMOutputWithPast(logits=logits, **{name: cache})

    def _begin(self, name: str, cache: Any, inputs: dict[str, Any], mask: Any) -> None:
        length = cache.get_seq_length()
        if reason := caches.refusal(cache) or _input_refusal(inputs, mask, length):
            return self.fall_back(reason)
        tokens = max(length + 1, getattr(self.config, "max_cache_len", None) or 0)
        graph = self.hooks.graph_for(name, cache, inputs, tokens)
        if isinstance(graph, str):
            return self.fall_back(graph)
        self.hooks.joined.refresh()
        graph.begin(self.hooks.model, cache)
        self._graph, self._shared_cache = graph, weakref.ref(cache)


def _input_refusal(inputs: dict[str, Any], mask: Any, length: int) -> str | None:
    if mask is not None and getattr(mask, "shape", ())[1:] != (length + 1,):
        return "its attention mask is not [batch, tokens]"
    for name, value in inputs.items():
        is_tensor = isinstance(value, torch.Tensor)
        if value.shape[-1:] != (1,) if is_tensor else not isinstance(value, int | str | None):
            return f"each step takes {name}"
    return None


_current = contextvars.ContextVar[_Decoding | None]("decoding", default=None)
