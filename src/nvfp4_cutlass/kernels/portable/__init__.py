"""Kernels for any GPU of sm_80 or later."""
