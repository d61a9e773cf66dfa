"""Gives the least time for a product on an H100, as measured with a plain read and cuBLAS."""

_LAUNCH_MICROSECONDS, _BYTES_PER_MICROSECOND, _FLOPS_PER_MICROSECOND = 1.7, 3.2e6, 790e6


def microseconds(weight_bytes: float, flops: float, launches: int = 1) -> float:
    work = max(weight_bytes / _BYTES_PER_MICROSECOND, flops / _FLOPS_PER_MICROSECOND)
    return launches * _LAUNCH_MICROSECONDS + work
