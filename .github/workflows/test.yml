name: Test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: test-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        system: [macos-latest, ubuntu-latest, windows-latest]
    runs-on: ${{ matrix.system }}
    timeout-minutes: 90
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v5
      - run: rustup toolchain install stable --profile minimal --no-self-update && rustup default stable
      - name: Put the Windows SDK's DXC on the path, without which DirectX has no subgroups
        if: runner.os == 'Windows'
        run: |
          compilers=("/c/Program Files (x86)/Windows Kits/10/bin"/*/x64/dxcompiler.dll)
          cygpath --windows "$(dirname "${compilers[-1]}")" >>"$GITHUB_PATH"
      - run: scripts/test
      - name: Report on the adapter
        if: ${{ !cancelled() }}
        run: target/release/moebius check --device gpu
