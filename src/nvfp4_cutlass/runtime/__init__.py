"""Turns built kernels into launches on torch's tensors. It knows nothing of NVFP4."""
