"""Our own wgmma kernels for Hopper."""
