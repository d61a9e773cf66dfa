"""Humming as a peer: at its defaults, and at the best of some tiles that were picked by timing."""

import importlib.util
import json
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..formats.tensor import NVFP4Tensor
from ..runtime.memory import ceil_div
from .peers import Contender

Config = dict[str, Any]


class Tile(NamedTuple):
    """Gives a CTA's and a warp's share of N and K, for any M in `tokens`."""

    tokens: range
    block: tuple[int, int]
    warp: tuple[int, int]
    stream_k: bool
    blocks_per_sm: int = 1
    mma: str = "wgmma"
    most_tokens: int = 176  # of a block
    stages: int = 4

    def config(self, m: int, n: int, k: int) -> Config | None:
        if m not in self.tokens or n % self.block[0] or k % self.block[1]:
            return None
        by_tma, tokens = self.mma == "wgmma", ceil_div(m, ceil_div(m, self.most_tokens))
        unit = 8 if by_tma or tokens <= 8 else 16
        tokens = ceil_div(tokens, unit) * unit
        return {
            "mma_type": self.mma,
            "block_shape": (tokens, *self.block),
            "warp_shape": (tokens, *self.warp),
            "use_stream_k": self.stream_k,
            "num_ctas_per_sm": self.blocks_per_sm,
            "num_stages": self.stages,
            "use_tma": by_tma,
            "use_warp_spec": by_tma,
            "use_pdl": True,
        }


# The winners among some forty, on three layers at five sizes of M, on an H100.
TILES = [
    Tile(range(1, 33), (64, 256), (32, 32), False, mma="mma", stages=5),
    Tile(range(1, 49), (64, 128), (32, 32), False, 2, "mma", stages=6),
    Tile(range(1, 17), (128, 128), (64, 32), True, 2, "mma"),
    Tile(range(1, 17), (256, 128), (64, 64), True),
    Tile(range(1, 65), (128, 256), (32, 64), False),
    Tile(range(1, 33), (128, 256), (32, 64), True),
    Tile(range(17, 49), (64, 256), (32, 64), False, mma="mma", stages=3),
    Tile(range(33, 129), (128, 128), (32, 64), False, stages=5),
    Tile(range(65, 257), (128, 128), (32, 64), False, most_tokens=64),
    Tile(range(129, 1025), (128, 64), (32, 64), False, most_tokens=256, stages=5),
    Tile(range(65, 2**31), (256, 64), (32, 64), True, stages=6),
    Tile(range(129, 2**31), (256, 64), (32, 64), False, stages=6),
]


def is_installed() -> bool:
    return importlib.util.find_spec("humming") is not None


def config_on(arch: int, layer: Any, m: int, mode: str = "dense") -> Config:
    """Returns the mma.sync configuration that Humming would choose on an Ampere or Ada GPU."""
    from humming.config import GemmType
    from humming.tune import _apply_raster_group_m, heuristics_map

    settings, kind = layer.humming_config, GemmType(mode)
    config: Config = heuristics_map[arch].get_config(settings, m, gemm_type=kind)
    config["mma_type"] = "mma"
    _apply_raster_group_m(config, settings, kind)
    return config


class Humming:
    """With an `arch`, its only contender is what Humming would run on that older GPU."""

    def __init__(
        self,
        weights: NVFP4Tensor,
        copies: int,
        dtype: torch.dtype,
        token_counts: Sequence[int],
        arch: int | None = None,
    ) -> None:
        from humming.tune import get_heuristics_config

        (n, k), linear = weights.shape, weights.to_layout("linear")
        self._layers = [layer_of(linear, dtype) for _ in range(copies)]
        if arch:
            self._configs = {
                "humming": {m: config_on(arch, self._layers[0], m) for m in token_counts}
            }
            return
        usual = {m: get_heuristics_config(self._layers[0].humming_config, m) for m in token_counts}
        self._configs = {
            "humming": usual,
            "humming_pdl": {m: {**config, "use_pdl": True} for m, config in usual.items()},
        }
        for number, tile in enumerate(TILES):
            picked = {m: config for m in token_counts if (config := tile.config(m, n, k))}
            self._configs[f"humming_tile{number}"] = picked

    def contenders(self, x: torch.Tensor) -> dict[str, Contender]:
        found = {}
        for name, by_tokens in self._configs.items():
            if len(x) in by_tokens:
                contender = self._with_table(x, by_tokens)
                try:
                    contender(0)
                except Exception as error:  # it refuses some tiles, with assertions among others
                    print(f"{name} cannot run {list(x.shape)}: {error!r:.200}", file=sys.stderr)
                    by_tokens.clear()
                else:
                    found[name] = contender
        return found

    def _with_table(self, x: torch.Tensor, by_tokens: dict[int, Config]) -> Contender:
        """Returns a contender with a whole table, whose kernels Humming compiles in parallel."""
        table = json.dumps([(m - 1, m, config) for m, config in sorted(by_tokens.items())])
        return lambda copy: self._layers[copy](x, tuning_config=table)


def layer_of(weights: NVFP4Tensor, dtype: torch.dtype) -> Any:
    """Returns Humming's layer for weights of [N, K] or [E, N, K] with one global scale."""
    from humming.layer import HummingLayer

    *lead, n, k = weights.shape
    stacked = (
        {"num_experts": lead[0], "pad_n_to_multiple": 256, "pad_k_to_multiple": 128} if lead else {}
    )
    format_name = {"quant_method": "modelopt", "quant_algo": "nvfp4"}
    with weights.device:
        layer = HummingLayer(
            shape_n=n, shape_k=k, torch_dtype=dtype, weight_config=format_name, **stacked
        )
    layer.to(weights.device).load_from_tensors(
        {
            "weight": weights.data.clone(),
            "weight_scale": weights.scales.view(torch.float8_e4m3fn).clone(),
            "weight_scale_2": torch.as_tensor(weights.global_scale).expand(lead or [1]).clone(),
        }
    )
    layer.transform()
    return layer
