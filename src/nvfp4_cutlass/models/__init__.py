"""Quantizes, dequantizes, merges and saves whole models."""
