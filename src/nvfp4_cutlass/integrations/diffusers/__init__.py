"""Connects our layers to diffusers. Only `defaults` can be imported without that library."""
