#!/usr/bin/env bash
# Installs the package outside the checkout, runs the README's example, and compiles kernels.
# usage: check_install.sh wheel|sdist|git [pip requirements to install first, such as torch==2.8.0]
#          into a new environment, with nvcc from the `nvcc` extra alone
#        check_install.sh quick
#          the wheel, beside the dependencies in .venv, with this machine's nvcc
set -euo pipefail
kind=${1:?say what to install: wheel, sdist, git or quick}
shift
checkout=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d --suffix=" with a space")
trap 'rm -rf "$work"' EXIT
cd "$work"
export NVFP4_CUTLASS_CACHE=$work/cache
awk '/^## / { wanted = /Products/ } /^```/ { inside = /python/; next } wanted && inside' \
  "$checkout/README.md" >example.py
grep -q nv.gemm example.py

if [ "$kind" = quick ]; then
  python=$checkout/.venv/bin/python
  "$python" -m pip install --quiet --no-deps --target site "$checkout"
  ls site/nvfp4_cutlass{/py.typed,-*/licenses/LICENSE}
  export PYTHONPATH=$work/site
  echo 'assert "/site/" in nv.__file__, nv.__file__' >>example.py
  "$python" example.py
  "$python" -m nvfp4_cutlass build --arch sm_90 --backend gemv --activations bf16 --out-dtype fp32
  exit
fi

python3 -m venv venv
venv/bin/pip install --quiet build "$@"
venv/bin/python -m build --outdir dist "$checkout" >/dev/null
case $kind in
  wheel) url=file://${work// /%20}/$(echo dist/*.whl) ;;
  sdist) url=file://${work// /%20}/$(echo dist/*.tar.gz) ;;
  git) url=git+file://localhost${checkout// /%20} ;;
  *) echo "cannot install '$kind': say wheel, sdist, git or quick" >&2 && exit 2 ;;
esac
venv/bin/pip install --quiet "nvfp4-cutlass[nvcc] @ $url"
ls venv/lib/*/site-packages/nvfp4_cutlass{/py.typed,-*/licenses/LICENSE}

# Only the host compiler is left to find, and not the toolkit beside it.
mkdir bin
for tool in gcc g++ as ld sh; do ln -s "$(command -v $tool)" bin/; done
isolated() { env -u CUDA_HOME PATH="$work/bin" "$@"; }
isolated venv/bin/python example.py
isolated venv/bin/nvfp4-cutlass doctor | grep "ok  nvcc .*$work/venv"
isolated venv/bin/nvfp4-cutlass build --arch sm_90 --backend gemv dense --activations bf16 \
  --out-dtype bf16
