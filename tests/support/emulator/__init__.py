"""Executes Blackwell's kernels, and our portable ones, on hardware that cannot run them.

Both emulators start from what nvcc makes of the product's own source: the host code, which they
link unchanged, and the PTX.

    builds.py    compiles a library as an object file that keeps its PTX
    blackwell/   the layouts and arithmetic of Blackwell's MMAs, for both emulators
    cpu/         interprets all of the PTX, and stands in for the CUDA runtime
    hopper/      replaces the instructions that sm_90a lacks, and runs the rest on the GPU

docs/emulator.md says what this shows and what it cannot.
"""
