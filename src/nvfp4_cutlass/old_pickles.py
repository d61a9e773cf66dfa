"""Keeps pickles from earlier releases loadable, where they name a module that has since moved."""

import importlib
import sys
import types

_OF_THE_QUANTIZER = ["Config", "Request", "Quantizer", "_num_parameters"]
# For each old module, this gives the new one and the names that a pickle can hold.
_MOVED = {
    "autotune": ("tuning.autotune", ["Tuned"]),
    "integrations.experts": ("integrations.transformers.expert_modules", ["OwnFunctions"]),
    "integrations.generation": ("generation", []),
    "integrations.generation.hooks": ("generation.hooks", ["Hooks"]),
    "integrations.llama4": ("integrations.transformers.llama4", ["SparseLlama4Moe"]),
    "integrations.quantizer": ("integrations.transformers.quantizer", _OF_THE_QUANTIZER),
    "nn.unfused": ("nn.unfused_experts", ["GroupedLinear", "UnfusedExperts"]),
}


class _MovedModule(types.ModuleType):
    def __getattr__(self, name: str) -> object:
        # The new module is imported only now, because it may need transformers.
        module, names = _MOVED[self.__name__.partition(".")[2]]
        if name not in names:
            raise AttributeError(f"{self.__name__} has moved to {__package__}.{module}")
        return getattr(importlib.import_module(f".{module}", __package__), name)


sys.modules.update({f"{__package__}.{old}": _MovedModule(f"{__package__}.{old}") for old in _MOVED})
