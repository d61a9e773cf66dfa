"""Whole models: to 4 bits, back to floats, and into a checkpoint."""
