"""Layers and whole models with NVFP4 weights."""
