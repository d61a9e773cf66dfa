"""Chooses the backend and the configuration for each call, and checks them before first use."""
