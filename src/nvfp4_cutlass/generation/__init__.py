"""Makes transformers' generate() replay one CUDA graph for each step.

| Once for each | Happens | In |
|---|---|---|
| Model | Our methods override the model's | hooks.py |
| Kind of step | Its call is traced, fused and compiled, for any sizes | program.py |
| Size | Memory is set aside, and the program captured | steps.py, cache.py, decode_graph.py |
| generate() | The prompt's cache is copied in, and the graph replayed | decoding.py |
"""

from typing import TypeVar

from ..integrations import require_transformers

Model = TypeVar("Model")


def optimize(model: Model) -> Model:
    """Makes the model's own generate() replay one CUDA graph for each token, and returns the model.

    The first generate() compiles and captures. Whatever cannot be sped up runs as before, with a
    PerformanceWarning that says why.
    """
    require_transformers("optimize")
    from . import hooks

    hooks.optimize(model)
    return model
