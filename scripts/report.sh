#!/usr/bin/env bash
# Tests and times everything on this GPU, and writes it all to report/. `make report` calls this.
# usage: report.sh PYTHON ARCH
set -uo pipefail
python=$1
arch=${2:?name the GPU that you expect, as in: make report ARCH=sm_100}
mkdir -p report
: >report/summary.txt
status=0

# Later steps run even if one fails: a borrowed GPU may not come again.
step() {
  local name=$1 verdict=passed
  shift
  "$@" 2>&1 | tee "report/$name.txt" || { verdict=FAILED status=1; }
  echo "$name: $verdict" >>report/summary.txt
}

step commit git describe --always --dirty
step gpu nvidia-smi
step doctor "$python" -m nvfp4_cutlass doctor
step tests "$python" -m pytest -m gpu --require-arch "$arch" --junitxml report/tests.xml
for layout in linear blocked; do
  step "bench-nvfp4-$layout" "$python" -m nvfp4_cutlass bench --layout "$layout" \
    --json "report/bench-nvfp4-$layout.json"
done
step bench-grid "$python" -m nvfp4_cutlass bench --suite grid --json report/bench-grid.json

cat report/summary.txt
exit $status
