"""Choosing a backend and a configuration, and timing them."""
