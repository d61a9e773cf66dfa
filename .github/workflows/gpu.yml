name: GPU

# Not on pull requests: a self-hosted runner would run a stranger's code.
on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: gpu-${{ github.ref }}
  cancel-in-progress: true

jobs:
  report:
    # The repository's variable GPU_RUNNERS lists those that exist, as in
    # [{"card": "b200", "arch": "sm_100"}, {"card": "h100", "arch": "sm_90"}]
    if: vars.GPU_RUNNERS != ''
    name: ${{ matrix.card }}
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(vars.GPU_RUNNERS) }}
    runs-on: [self-hosted, linux, "${{ matrix.card }}"]
    timeout-minutes: 180
    steps:
      - uses: actions/checkout@v7
      - name: Test every configuration, run the benchmarks, and tune
        run: make report ARCH="$ARCH"
        env:
          ARCH: ${{ matrix.arch }}
      - uses: actions/upload-artifact@v7
        if: always()
        with:
          name: report-${{ matrix.card }}
          path: report/report.md
