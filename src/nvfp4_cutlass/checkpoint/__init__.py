"""Reads the FP4 checkpoints of other tools, and writes the compressed-tensors format."""
