"""The benchmark: our kernels beside the memory limit and other libraries."""
