"""The tensors behind the raw addresses in a kernel's packed arguments."""

import ctypes
import math

import torch

from tests.support.oracle import values_of

FLOAT_TYPES = (torch.float16, torch.bfloat16, torch.float32)
BY_NAME = dict(zip(("fp16", "bf16", "fp32"), FLOAT_TYPES, strict=True))


def memory(address, shape, strides=None, dtype=torch.uint8):
    strides = strides or [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    count = 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
    raw = (ctypes.c_uint8 * (count * dtype.itemsize)).from_address(address)
    return torch.frombuffer(raw, dtype=dtype).as_strided(shape, strides)


def floats(field, batch, rows, if_absent):
    if not field.data:
        return torch.full((batch, rows), if_absent, dtype=torch.float64)
    strides = (field.batch_stride, field.row_stride)
    return memory(field.data, (batch, rows), strides, FLOAT_TYPES[field.type]).double()


def scale_places(scales, batch, rows, blocks):
    """The bytes that the scales lie in, and each one's index there."""
    r, c = torch.arange(rows)[:, None], torch.arange(blocks)
    index = torch.arange(batch)[:, None, None] * scales.batch_stride
    index = index + r % 32 * scales.row_stride_1 + r // 32 % 4 * scales.row_stride_32
    index = index + r // 128 * scales.row_stride_128 + c // 4 * scales.group_stride + c % 4
    return memory(scales.data, (int(index.max()) + 1,)), index


def rows_of(operand, batch, rows, width, dtype=torch.uint8):
    strides = (operand.batch_stride // dtype.itemsize, operand.row_stride // dtype.itemsize, 1)
    return memory(operand.data, (batch, rows, width), strides, dtype)


def values(operand, kind, batch, rows, k):
    """In float64, without the global scale."""
    if kind != "nvfp4":
        return rows_of(operand, batch, rows, k, BY_NAME[kind]).double()
    raw, index = scale_places(operand.scales, batch, rows, k // 16)
    scales = raw[index]
    decoded = values_of(rows_of(operand, batch, rows, k // 2), scales.clamp(max=126))
    return decoded.where(scales.repeat_interleave(16, -1) < 127, torch.nan)


def output(field, shape):
    strides = (field.batch_stride, field.row_stride, field.column_stride)
    return memory(field.data, shape, strides, FLOAT_TYPES[field.type])
