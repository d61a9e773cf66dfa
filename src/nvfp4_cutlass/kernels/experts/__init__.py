"""Backends that compute a whole expert layer."""
