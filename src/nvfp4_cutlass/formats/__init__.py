"""The NVFP4 format: its container, its scale layouts, and conversions to and from floats."""

from . import dequantize, quantize, scale_layout

CONVERSION_KERNELS = (scale_layout.KERNEL, quantize.KERNEL, dequantize.KERNEL)
