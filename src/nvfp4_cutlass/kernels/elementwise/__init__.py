"""Kernels that run before or after a product: quantizing, routing and separate epilogues."""
