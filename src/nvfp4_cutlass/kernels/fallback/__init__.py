"""Backends that need no nvcc."""
