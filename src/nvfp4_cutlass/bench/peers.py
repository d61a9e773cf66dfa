"""What our kernels are timed against. Each contender takes the index of a copy of the weights."""

import importlib.util
import json
from collections.abc import Callable, Sequence
from ctypes import c_int64, c_void_p
from typing import Any

import torch

from ..formats.tensor import NVFP4Tensor
from ..runtime.kernel import Kernel, Queue, Struct
from ..runtime.placeholders import address_of
from ..runtime.steps import Steps

Contender = Callable[[int], torch.Tensor]


class _ReadArgs(Struct):
    cpp_name = "read_only::Args"
    _fields_ = (("data", c_void_p), ("vectors", c_int64), ("sink", c_void_p), ("queue", Queue))


READ_ONLY = Kernel("read_only", "read_only.cuh", "read_only::run", _ReadArgs)


def read_only(size: int, copies: int, device: torch.device) -> Contender:
    """A kernel that reads `size` bytes and does nothing else."""
    buffers = [torch.randint(256, (size,), dtype=torch.uint8, device=device) for _ in range(copies)]
    sink = torch.zeros(1, dtype=torch.int32, device=device)
    steps = Steps(device, (buffers[0], sink))
    data, written = steps.inputs
    assert written is not None
    steps.launch(READ_ONLY, _ReadArgs(address_of(data), size // 16, address_of(written)))
    plan = steps.plan(written)

    def read(copy: int) -> torch.Tensor:
        plan.run_on((buffers[copy], sink))
        return sink

    return read


class Cublas:
    """torch.matmul on weights decoded beforehand."""

    def __init__(self, weights: NVFP4Tensor, copies: int, dtype: torch.dtype) -> None:
        self._weights = [weights.dequantize(dtype) for _ in range(copies)]

    def contenders(self, x: torch.Tensor) -> dict[str, Contender]:
        return {"cublas": lambda copy: x @ self._weights[copy % len(self._weights)].mT}


class Humming:
    """Humming with its default tiles, without and with programmatic dependent launch."""

    @staticmethod
    def is_installed() -> bool:
        return importlib.util.find_spec("humming") is not None

    def __init__(
        self, weights: NVFP4Tensor, copies: int, dtype: torch.dtype, token_counts: Sequence[int]
    ) -> None:
        from humming.tune import get_heuristics_config

        self._layers = [self._layer(weights.to_layout("linear"), dtype) for _ in range(copies)]
        # Its table has a kernel for each range of M. Compile only the ranges that will run.
        table = [
            (low, high, config)
            for low, high, config in get_heuristics_config(self._layers[0].humming_config)
            if any(low < m <= high for m in token_counts)
        ]
        with_pdl = [(low, high, {**config, "use_pdl": True}) for low, high, config in table]
        self._tables = {"humming": json.dumps(table), "humming_pdl": json.dumps(with_pdl)}

    @staticmethod
    def _layer(weights: NVFP4Tensor, dtype: torch.dtype) -> Any:
        from humming.layer import HummingLayer

        n, k = weights.shape
        format_name = {"quant_method": "modelopt", "quant_algo": "nvfp4"}
        with weights.device:
            layer = HummingLayer(shape_n=n, shape_k=k, torch_dtype=dtype, weight_config=format_name)
        layer.to(weights.device).load_from_tensors(
            {
                "weight": weights.data.clone(),
                "weight_scale": weights.scales.view(torch.float8_e4m3fn).clone(),
                "weight_scale_2": torch.as_tensor(weights.global_scale).reshape(1).clone(),
            }
        )
        layer.transform()
        return layer

    def contenders(self, x: torch.Tensor) -> dict[str, Contender]:
        def with_table(table: str) -> Contender:
            return lambda copy: self._layers[copy](x, tuning_config=table)

        return {name: with_table(table) for name, table in self._tables.items()}
