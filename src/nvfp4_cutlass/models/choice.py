"""Chooses which of a model's modules to quantize, and gives every reason why some cannot be."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from fnmatch import fnmatchcase
from types import EllipsisType

import torch

from ..checkpoint.fused import fused_sets
from ..checkpoint.refusals import some_of
from ..formats.dtypes import kind_of
from ..integrations import diffusers_models, is_peft, transformers_models
from ..integrations.diffusers import defaults
from ..integrations.sites import NEVER_CALLED
from ..integrations.transformers.expert_modules import is_experts
from ..nn.frozen import FrozenLayer
from . import servers
from .targets import ExpertsTarget, LinearTarget, Target

Ignore = Iterable[str | EllipsisType] | str | EllipsisType


class Choice:
    """Finds the modules to quantize, and changes nothing. `ignore` is quantize_model's."""

    def __init__(self, model: torch.nn.Module, ignore: Ignore) -> None:
        given = [ignore] if isinstance(ignore, str | EllipsisType) else list(ignore)
        self._patterns = [pattern for pattern in given if pattern is not ...]
        tests = {pattern: _test_for(pattern) for pattern in self._patterns}
        kept = [*_always_float(model), *(_float_by_default(model) if ... in given else ())]
        floats = {id(module) for outer in kept for module in outer.modules()}
        floats |= {id(module) for module in _adapters(model)}
        self._faults: dict[tuple[type, str], list[str]] = defaultdict(list)
        self._is_offloaded = any(hasattr(module, "_hf_hook") for module in model.modules())
        matched: set[str] = set()
        targets: dict[int, Target] = {}
        for name, module in model.named_modules(remove_duplicate=False):
            matching = {pattern for pattern, test in tests.items() if test(name)}
            matched |= matching
            if matching or id(module) in floats:
                continue
            if id(module) in targets:
                targets[id(module)].names.append(name)
            elif target := self._checked(name, module):
                targets[id(module)] = target
        self.targets = list(targets.values())
        self._unmatched = [pattern for pattern in tests if pattern not in matched]

    def _checked(self, name: str, module: torch.nn.Module) -> Target | None:
        try:
            if target := _target_of(name, module):
                if self._is_offloaded and any(p.is_meta for p in module.parameters()):
                    raise ValueError(
                        "accelerate has offloaded it. Load the model without offloading, or run "
                        "`nvfp4-cutlass quantize`, which needs little memory"
                    )
                target.check()
        except (TypeError, ValueError) as error:
            self._faults[type(error), str(error)].append(name)
            return None
        return target

    def raise_if_refused(self, advice: Callable[[list[str]], str]) -> None:
        """Raises one error with every cause. `advice` tells how to ignore some patterns."""
        if self._unmatched:
            raise ValueError(f"ignore: no module matches {self._unmatched}")
        if self._faults:
            lines = [
                f"layer {some_of(map(repr, names))}: {cause}. To leave "
                f"{'them' if names[1:] else 'it'} in floats, {advice(_patterns_for(names))}"
                for (_, cause), names in self._faults.items()
            ]
            kind = TypeError if {kind for kind, _ in self._faults} == {TypeError} else ValueError
            raise kind("\n  ".join(["nothing was quantized:", *lines]))
        if not self.targets:
            raise ValueError(
                f"model has no float torch.nn.Linear or experts outside ignore={self._patterns} "
                "and what stays float by default"
            )


def in_fused_sets(model: torch.nn.Module, names: Iterable[str]) -> list[list[str]]:
    """Divides modules as a server will, which goes by the names in the checkpoint."""
    stored = {name: name.replace(".base_layer", "") for name in names}
    for path, inner in servers.outermost_models(model).items():
        from ..integrations.transformers.names import StoredNames

        prefix, own = f"{path}." if path else "", StoredNames(inner)
        for name, plain in stored.items():
            if name.startswith(prefix):
                stored[name] = prefix + own.layer(plain.removeprefix(prefix))
    owners = defaultdict(list)
    for name, stored_name in stored.items():
        owners[stored_name].append(name)
    return [[name for each in fused for name in owners[each]] for fused in fused_sets(owners)]


def _test_for(pattern: object) -> Callable[[str], bool]:
    if not isinstance(pattern, str):
        raise TypeError(f"ignore must hold strings or ..., got {kind_of(pattern)}")
    if not pattern.startswith("re:"):
        return lambda name: fnmatchcase(f".{name}.", f"*.{pattern}.*")
    try:
        regex = re.compile(pattern.removeprefix("re:"))
    except re.error as error:
        raise ValueError(f"ignore: {pattern!r} is not a regular expression: {error}") from None
    # As in compressed-tensors, it matches from the start. An enclosing module may match instead.
    return lambda name: any(regex.match(name[: end.start()]) for end in re.finditer(r"\.|$", name))


def _patterns_for(names: list[str]) -> list[str]:
    if len(names) == 1:
        return names
    return list(dict.fromkeys(re.sub(r"(?<=\.)\d+(?=\.)", "*", name) for name in names))


def _target_of(name: str, module: torch.nn.Module) -> Target | None:
    if isinstance(module, FrozenLayer):
        return None
    if is_experts(module):
        return ExpertsTarget(name, module)
    if name.endswith("experts") and any(p.ndim > 2 for p in module.parameters(recurse=False)):
        raise ValueError("mixture-of-experts weights need transformers' experts interface")
    if isinstance(module, torch.nn.Linear) or type(module).__name__ == "Conv1D":
        return LinearTarget(name, module)
    return None


def _always_float(model: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """Yields routers, which servers keep in floats, and layers never called or called in fp32."""
    yield from map(model.get_submodule, servers.routers(model))
    for inner in diffusers_models(model).values():
        yield from (m for name, m in inner.named_modules() if defaults.needs_float32(inner, name))
    for owner in model.modules():
        for name, child in owner.named_children():
            if (type(owner).__name__, name) in NEVER_CALLED:
                yield child


def _float_by_default(model: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """Yields what `...` stands for in `ignore`, so that the model can be saved and served."""
    yield from _heads(model)
    yield from map(model.get_submodule, servers.float_only(model))
    for name, inner in (found := diffusers_models(model)).items():
        if not servers.is_within(name, found.keys() - {name}):
            yield from defaults.float_by_default(inner)


def _adapters(model: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """Yields what peft added or trains, which is all that it wraps except a base layer."""
    for owner in model.modules():
        if is_peft(owner):
            for name, child in owner.named_children():
                if name not in ("base_model", "model", "base_layer"):
                    yield from child.modules()


def _heads(model: torch.nn.Module) -> Iterator[torch.nn.Module]:
    embeddings = (module for module in model.modules() if isinstance(module, torch.nn.Embedding))
    tables = {id(module._parameters.get("weight")) for module in embeddings} - {id(None)}
    for name, module in model.named_modules(remove_duplicate=False):
        if name.rpartition(".")[2] == "lm_head" or id(module._parameters.get("weight")) in tables:
            yield module
    for each in transformers_models(model).values():
        if isinstance(head := each.get_output_embeddings(), torch.nn.Module):
            yield head
    for each in servers.outermost_models(model).values():
        # A task's class adds these around its backbone.
        added = [child for child in each.children() if not transformers_models(child)]
        if len(added) < len(list(each.children())):
            for child in added:
                if not any(isinstance(m, torch.nn.ModuleList) for m in child.modules()):
                    yield child
