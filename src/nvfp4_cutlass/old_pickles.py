"""Lets pickles open that name a class by the module which held it in an earlier release."""

import importlib
import sys
import types

# For each old module, this gives the new one and the names that a pickle can hold.
_MOVED = {
    "integrations.generation": ("generation", ()),
    "integrations.generation.hooks": ("generation.hooks", ("Hooks",)),
}


class _MovedModule(types.ModuleType):
    def __getattr__(self, name: str) -> object:
        # The new module is imported only now, because it may need transformers.
        module, names = _MOVED[self.__name__.partition(".")[2]]
        if name not in names:
            raise AttributeError(f"{self.__name__} has moved to {__package__}.{module}")
        return getattr(importlib.import_module(f".{module}", __package__), name)


sys.modules.update({f"{__package__}.{old}": _MovedModule(f"{__package__}.{old}") for old in _MOVED})
