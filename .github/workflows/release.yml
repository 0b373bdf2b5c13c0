name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  build:
    strategy:
      matrix:
        include:
          - { system: macos-latest, target: aarch64-apple-darwin, program: moebius }
          # An older system, so that the binary needs no recent glibc.
          - { system: ubuntu-22.04, target: x86_64-unknown-linux-gnu, program: moebius }
          - { system: windows-latest, target: x86_64-pc-windows-msvc, program: moebius.exe }
    runs-on: ${{ matrix.system }}
    env:
      TARGET: ${{ matrix.target }}
      PROGRAM: ${{ matrix.program }}
    steps:
      - uses: actions/checkout@v5
      - run: rustup toolchain install stable --profile minimal --no-self-update && rustup default stable
      - run: cargo build --release --locked --target "$TARGET"
      - name: Pack
        run: |
          mkdir "moebius-$TARGET"
          cp "target/$TARGET/release/$PROGRAM" README.md LICENSE-* src/quant/codebooks/NOTICE "moebius-$TARGET"
          "moebius-$TARGET/$PROGRAM" --version
          tar -czf "moebius-$TARGET.tar.gz" "moebius-$TARGET"
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.target }}
          path: moebius-*.tar.gz
          if-no-files-found: error

  draft:
    if: github.ref_type == 'tag'
    needs: build
    runs-on: ubuntu-latest
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v5
        with:
          merge-multiple: true
      - name: Draft a release with the archives
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: |
          sha256sum moebius-*.tar.gz >SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --draft --verify-tag --generate-notes moebius-*.tar.gz SHA256SUMS
