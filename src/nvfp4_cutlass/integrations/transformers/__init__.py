"""Loads checkpoints into transformers' models, and knows how it names and saves their layers."""
