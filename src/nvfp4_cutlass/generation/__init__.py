"""Makes transformers' generate() replay one CUDA graph for each token.

hooks.py   takes over the model's call for each new token, and nothing else of generate()
step.py    one such call, with inputs and a cache at fixed addresses
trace.py   the model's own forward, as a graph of operators
fusion.py  joins products in that graph, by their data flow and not by their names
segments.py  compiles what lies between the products, once for all layers
"""

from typing import TypeVar

from ..integrations import require_transformers

Model = TypeVar("Model")


def optimize(model: Model) -> Model:
    """Makes the model's own generate() replay one CUDA graph for each token. In place.

    The first generate() for a batch size compiles and captures. Whatever cannot be sped up runs as
    before, with a PerformanceWarning that says why.
    """
    require_transformers("optimize")
    from . import hooks

    hooks.optimize(model)
    return model
