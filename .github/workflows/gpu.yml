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
    name: ${{ matrix.card }}
    strategy:
      fail-fast: false
      matrix:
        include:
          - { card: b200, arch: sm_100 }
          - { card: h100, arch: sm_90 }
    runs-on: [self-hosted, linux, "${{ matrix.card }}"]
    timeout-minutes: 180
    steps:
      - uses: actions/checkout@v4
      - name: Test every configuration, then run the benchmark
        run: make report ARCH="$ARCH"
        env:
          ARCH: ${{ matrix.arch }}
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: report-${{ matrix.card }}
          path: report/
