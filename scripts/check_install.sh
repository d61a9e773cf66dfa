#!/usr/bin/env bash
# Installs a wheel, built from the sdist, outside the checkout; then runs the demo and compiles
# kernels with nvcc from the `nvcc` extra alone.
# usage: check_install.sh [pip requirements to install first, such as torch==2.8.0]
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

python3 -m venv venv
venv/bin/pip install --quiet build "$@"
venv/bin/python -m build --outdir dist "$checkout" >/dev/null
venv/bin/pip install --quiet "$(echo dist/*.whl)[nvcc]"
cp "$checkout/examples/gemm_and_gemv.py" .

# Only the host compiler is left to find, and not the toolkit beside it.
mkdir bin
for tool in gcc g++ as ld sh touch; do ln -s "$(command -v $tool)" bin/; done
isolated() { env -u CUDA_HOME PATH="$work/bin" NVFP4_CUTLASS_CACHE="$work/cache" "$@"; }
isolated venv/bin/python gemm_and_gemv.py
isolated venv/bin/nvfp4-cutlass doctor | grep "ok  nvcc .*$work/venv"
isolated venv/bin/nvfp4-cutlass build --arch sm_90 --backend gemv sm90 --activations bf16
