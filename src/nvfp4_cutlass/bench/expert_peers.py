"""An expert layer made of Humming's products, with its routing prepared beforehand."""

import json
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..formats.tensor import NVFP4Tensor
from . import expert_glue
from .humming import config_on, layer_of

MODES = {"humming_indexed": "indexed", "humming_grouped": "grouped_contiguous"}


def _table(layer: Any, mode: str, row_counts: Sequence[int], arch: int | None) -> list[Any]:
    """Returns the entries of Humming's table that these sizes use, so that only those compile."""
    from humming.tune import get_heuristics_config

    if arch:
        return [(m - 1, m, config_on(arch, layer, m, mode)) for m in sorted(row_counts)]
    table = get_heuristics_config(layer.humming_config, gemm_type=mode)
    return [entry for entry in table if any(entry[0] < m <= entry[1] for m in row_counts)]


class _Product:
    """Holds several copies of one stack of weights as Humming's layers."""

    def __init__(
        self, weights: NVFP4Tensor, copies: int, row_counts: Sequence[int], arch: int | None
    ) -> None:
        self._experts = weights.shape[0]
        self._layers = [layer_of(weights, torch.bfloat16) for _ in range(copies)]
        self._tables = {
            mode: _table(self._layers[0], mode, row_counts, arch) for mode in MODES.values()
        }

    def routed(
        self, mode: str, copy: int, ids: torch.Tensor, top_k: int
    ) -> Callable[[torch.Tensor], torch.Tensor]:
        from humming.testing.data import generate_moe_tensors

        table, rows = self._tables[mode], ids.numel()
        height = next(config["block_shape"][0] for low, high, config in table if low < rows <= high)
        _, offsets, order, experts, padded = generate_moe_tensors(ids, self._experts, mode, height)
        keywords: dict[str, Any] = {
            "compute_config": json.dumps({"gemm_type": mode}),
            "tuning_config": json.dumps(table),
            "valid_shape_m": rows,
        }
        if mode == "indexed":
            keywords.update(
                sorted_ids=order, expert_ids=experts, num_tokens_padded=padded, top_k=top_k
            )
        else:
            keywords["expert_layout"] = offsets
        return lambda x: self._layers[copy](x, **keywords)


class HummingExperts:
    def __init__(
        self,
        gate_up: NVFP4Tensor,
        down: NVFP4Tensor,
        copies: int,
        row_counts: Sequence[int],
        arch: int | None,
    ) -> None:
        self._first, self._second = (_Product(w, copies, row_counts, arch) for w in (gate_up, down))

    def routed(
        self, mode: str, copy: int, ids: torch.Tensor, weights: torch.Tensor
    ) -> Callable[[torch.Tensor], torch.Tensor]:
        """Returns the layer for this routing, as a function of x."""
        first = self._first.routed(mode, copy, ids, ids.shape[1])
        second = self._second.routed(mode, copy, ids, 1)
        pairs = ids.flatten().argsort(stable=True)
        tokens, places = pairs[:, None] // ids.shape[1], pairs.argsort().view(ids.shape)
        gathers = mode == "indexed"

        def layer(x: torch.Tensor) -> torch.Tensor:
            both = first(x if gathers else expert_glue.sum_rows(x, tokens, None))
            rows = second(expert_glue.swiglu(both))
            return expert_glue.sum_rows(rows, None if gathers else places, weights)

        return layer
