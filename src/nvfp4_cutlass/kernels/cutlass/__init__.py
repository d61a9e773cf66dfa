"""Backends that are built from CUTLASS's collectives."""
