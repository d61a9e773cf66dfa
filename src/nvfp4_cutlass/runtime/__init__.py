"""From built kernels to launches on torch's tensors. Knows nothing of NVFP4."""
