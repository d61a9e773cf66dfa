"""Layers and whole models with NVFP4 weights."""

from .linear import NVFP4Linear

__all__ = ["NVFP4Linear"]
