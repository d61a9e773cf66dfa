"""Builds the quantization_config that says which layer of a saved checkpoint has which format."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from .fused import fused_sets
from .stored_experts import parse
from .writer import Encoded

# transformers drops the global scales of NVFP4 experts, and fills experts at random if it expects
# them stacked. It stops at a status that it does not know, and shows it. Servers never read it.
_STATUS_WITH_EXPERTS = "compressed; load with nvfp4_cutlass or a server"


class Declaration:
    """Collects layers by the names that they have in the checkpoint."""

    def __init__(self, cache_scheme: dict[str, Any] | None = None) -> None:
        self._cache_scheme = cache_scheme
        # Servers match a layer's stored name, and transformers the name in its own model.
        self.aliases: dict[str, str] = {}
        # Servers do not take an embedding or a head for a "Linear", so a group must name them.
        self.not_linear: set[str] = set()
        self._schemes: dict[str, str] = {}  # Each is JSON, so that it can be a key.
        self._global_scales: dict[str, tuple[float, ...]] = {}
        self._floats: list[str] = []
        self._float_patterns: list[str] = []

    @property
    def quantized(self) -> list[str]:
        return list(self._schemes)

    def add_layer(self, name: str, layer: Encoded) -> None:
        tensors, scheme = layer
        self._schemes[name] = json.dumps(scheme)
        scales = (value for part, value in tensors.items() if part.endswith("_global_scale"))
        self._global_scales[name] = tuple(map(float, scales))

    def add_float(self, name: str) -> None:
        self._floats.append(name)

    def add_float_module(self, name: str, under_any_prefix: bool = False) -> None:
        """Declares all that is in a module float, however a server names or fuses its layers."""
        pattern = rf"(.*\.)?{re.escape(name)}" if under_any_prefix else re.escape(name)
        pattern += r"(\..*)?$"
        if not under_any_prefix or not any(map(re.compile(pattern).match, self._schemes)):
            self._float_patterns.append(f"re:{pattern}")

    def unequal_sets(self, model_types: Iterable[str] = ()) -> Iterator[list[str]]:
        """Yields the layers that a server runs as one, but that differ in format or scales."""
        for names in fused_sets([*self._schemes, *self._floats], model_types):
            if len({(self._schemes.get(n), self._global_scales.get(n)) for n in names}) > 1:
                yield names

    def mixed_experts(self) -> list[str]:
        """Returns the modules whose experts are not all in one format."""
        schemes = defaultdict(set)
        for name, scheme in self._schemes.items():
            if owner := experts_owner(name):
                schemes[owner].add(scheme)
        return [owner for owner, own in schemes.items() if len(own) > 1]

    def config(self) -> dict[str, Any]:
        by_scheme = defaultdict(list)
        for name, scheme in self._schemes.items():
            by_scheme[scheme].append(name)
        mixed = set(self.mixed_experts())
        groups = {}
        for index, (scheme, names) in enumerate(by_scheme.items()):
            if len(by_scheme) == 1:
                targets = ["Linear", *self._spelled(n for n in names if n in self.not_linear)]
            else:  # SGLang would try the class "Linear" before the names of a fused layer's parts.
                targets = self._spelled(_target(name, mixed) for name in names)
            groups[f"group_{index}"] = {**json.loads(scheme), "targets": targets}
        formats = {group["format"] for group in groups.values()}
        status = _STATUS_WITH_EXPERTS if any(map(experts_owner, self._schemes)) else "compressed"
        return {
            "quant_method": "compressed-tensors",
            "format": formats.pop() if len(formats) == 1 else "mixed-precision",
            "quantization_status": status,
            "config_groups": groups,
            "ignore": self._spelled([*self._floats, *self._float_patterns]),
            **({"kv_cache_scheme": self._cache_scheme} if self._cache_scheme else {}),
        }

    def _spelled(self, names: Iterable[str]) -> list[str]:
        return [*dict.fromkeys(n for name in names for n in (name, self.aliases.get(name, name)))]


def experts_owner(name: str) -> str | None:
    """Returns the module that holds this layer, if the layer is one expert's projection."""
    owner, slot = parse(name) or ("", None)
    return owner if slot and slot.expert is not None and "expert" in owner else None


def _target(name: str, mixed_experts: set[str]) -> str:
    """Returns a pattern for an expert, because servers ask for it under names of their own."""
    owner = experts_owner(name)
    return rf"re:{re.escape(owner)}\..*" if owner and owner not in mixed_experts else name
