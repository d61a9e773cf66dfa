"""Knows what vLLM and SGLang can read of a quantized transformers model."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from ..checkpoint.declaration import Declaration, experts_owner
from ..checkpoint.refusals import Refusals, some_of
from ..checkpoint.towers import tower_of
from ..integrations import transformers_models

_ROUTERS = ("gate", "router", "shared_expert_gate")
# The model classes of vLLM 0.36 or SGLang 1.0 build these without a quantization config, or read
# their weights as floats. Each row has patterns for the model's type and for the end of a module's
# name in transformers.
_FLOAT_ONLY = (
    (".*", "kv_b_proj|pooler"),
    ("(?!minimax_m3).*", "indexer"),  # vLLM fuses MiniMax-M3's with q, k and v.
    ("deepseek_v4.*", "compressor|o_a_proj"),
    ("gemma3n.*", "altup"),
    ("qwen4.*", "input_mix_weight_(down|up)|block_inject_weight"),
    ("step3p.*", "g_proj"),
    ("olmo", "self_attn"),
    ("inkling2.*", r"o_proj\.linear"),
    ("mistral_large4.*", "q_a_proj|kv_a_proj_with_mqa"),
    ("bailing_hybrid", "[qkvbfg]_proj"),  # vLLM fuses what SGLang keeps in floats with the rest.
)
# For these models, servers take experts only stacked or in the format of the release.
_OWN_EXPERT_LAYOUTS = ("gpt_oss", "zaya", "ergo", "deepseek_v4")
_TOWER = "a part of a vision or audio tower, or of its projector"


def routers(model: torch.nn.Module) -> Iterator[str]:
    for path, owner in model.named_modules():
        children = dict(owner.named_children())
        if "experts" in children:
            yield from (f"{path}.{name}".lstrip(".") for name in _ROUTERS if name in children)


def towers(model: torch.nn.Module) -> list[str]:
    """Returns the outermost modules of a multimodal model that are outside its language model."""
    found: list[str] = []
    for path, inner in transformers_models(model).items():
        if is_within(path, found):
            continue
        if inner.config.is_encoder_decoder and inner.main_input_name != "input_ids":
            encoder = inner.get_encoder()
            names = [name for name, m in inner.named_modules() if name and m is encoder]
        elif any(map(tower_of, inner.config.sub_configs)):
            names = list(_beside_the_language_model(inner))
        else:
            continue
        found += (f"{path}.{name}".lstrip(".") for name in names)
    return list(dict.fromkeys(found))


def _beside_the_language_model(model: Any) -> Iterator[str]:
    text = type(model.config.get_text_config(decoder=True))
    inner = transformers_models(model)
    kept = [name for name, each in inner.items() if type(each.config) is text]
    is_apart = bool(kept) and text is not type(model.config)
    found: list[str] = []
    for name, module in model.named_modules():
        if not name or is_within(name, found):
            continue
        if is_apart:
            is_text = is_within(name, kept) or any(is_within(each, [name]) for each in kept)
            is_head = module is model.get_output_embeddings() or name.endswith("lm_head")
            is_tower = not is_text and not is_head
        else:  # The towers sit inside the language model, so only their names tell.
            is_tower = tower_of(name) is not None
        if is_tower:
            found.append(name)
            yield name


def converted_layers(model: torch.nn.Module) -> Iterator[str]:
    """Yields the Linear layers that are not stored as they are, nor as whole parts of them."""
    for path, inner in outermost_models(model).items():
        from ..integrations.transformers.names import StoredNames

        names = StoredNames(inner)
        for name, module in inner.named_modules():
            is_linear = isinstance(module, torch.nn.Linear)
            if is_linear and names.is_converted(name) and len(names.stored_rows(name, 0)) == 1:
                yield f"{path}.{name}".lstrip(".")


def outermost_models(model: torch.nn.Module) -> dict[str, Any]:
    """Returns, by name, the transformers models that are not within another."""
    found: dict[str, Any] = {}
    for name, inner in transformers_models(model).items():
        if not is_within(name, found):
            found[name] = inner
    return found


def float_only(model: torch.nn.Module) -> dict[str, str]:
    """Returns the modules that a server holds only in floats, and words for what each one is."""
    types = model_types(model)
    endings = [name for own, name in _FLOAT_ONLY if any(re.fullmatch(own, t) for t in types)]
    pattern = re.compile(rf"(^|\.)({'|'.join(endings)})$")
    listed = (name for name, _ in model.named_modules() if types and pattern.search(name))
    return {
        **dict.fromkeys(listed, "this layer"),
        **dict.fromkeys(converted_layers(model), "a weight that transformers splits or permutes"),
        **dict.fromkeys(routers(model), "a router"),
        **dict.fromkeys(towers(model), _TOWER),
    }


def model_types(model: torch.nn.Module) -> set[str]:
    return {each.config.model_type for each in transformers_models(model).values()}


def is_within(name: str, modules: Iterable[str]) -> bool:
    return any(not outer or f"{name}.".startswith(f"{outer}.") for outer in modules)


def check(
    model: torch.nn.Module,
    layers: Mapping[str, torch.nn.Module],
    declaration: Declaration,
    way_out: str,
) -> None:
    """Raises ValueError if a server would misread or reject the model with these layers."""
    refusals = Refusals(f"{type(model).__name__} for vLLM and SGLang ({way_out} allows it)", "save")
    for where, cause in _faults(model, layers, declaration):
        refusals.add_layer(where, cause)
    refusals.raise_if_any()


def _faults(
    model: Any, layers: Mapping[str, torch.nn.Module], declaration: Declaration
) -> Iterator[tuple[str, str]]:
    floats = float_only(model)
    for name, layer in layers.items():
        if isinstance(layer, torch.nn.Embedding):
            yield f"layer {name!r}", "servers hold an embedding only in floats"
        elif outer := next((each for each in floats if is_within(name, [each])), None):
            yield f"layer {name!r}", f"servers hold {floats[outer]} only in floats"
    kind = model.config.get_text_config().model_type
    owner = next(filter(None, map(experts_owner, declaration.quantized)), None)
    if owner and kind in _OWN_EXPERT_LAYOUTS:
        yield f"layer {owner!r}", f"servers do not read {kind}'s experts from compressed-tensors"
    for names in declaration.unequal_sets(model_types(model)):
        yield (
            f"layers {some_of(names, shown=8)}",
            "servers run them as one, but their formats, global scales or input scales differ. "
            "Quantize all of them in one call, or none",
        )
    for owner in declaration.mixed_experts():
        yield f"layer {owner!r}", "servers need all projections of these experts in one format"
