"""Makes transformers' generate() replay one CUDA graph for each token.

hooks.py takes over the model's call for each new token, and decode_graph.py captures that call. On
the way, trace.py turns it into a graph of operators, fusion.py fuses the products in the graph, and
segments.py compiles what lies between them.
"""

from typing import TypeVar

from ..integrations import require_transformers

Model = TypeVar("Model")


def optimize(model: Model) -> Model:
    """Makes the model's own generate() replay one CUDA graph for each token, and returns the model.

    The first generate() for a batch size compiles and captures. Whatever cannot be sped up runs as
    before, with a PerformanceWarning that says why.
    """
    require_transformers("optimize")
    from . import hooks

    hooks.optimize(model)
    return model
