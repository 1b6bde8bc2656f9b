# Publishes a release when a tag such as v0.2.0 is pushed. The logic is in deploy/dist, which `make dist` runs.
name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

env:
  REPOSITORY: ${{ github.repository }}
  RUSTUP_TOOLCHAIN: "1.95"

defaults:
  run:
    shell: bash

jobs:
  check:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - run: make dist STEP="versions $GITHUB_REF_NAME"

  test:
    needs: check
    uses: ./.github/workflows/test.yml

  command:
    needs: test
    strategy:
      matrix:
        include:
          - {runner: ubuntu-24.04, target: x86_64-unknown-linux-musl}
          - {runner: ubuntu-24.04-arm, target: aarch64-unknown-linux-musl}
          - {runner: macos-15, target: x86_64-apple-darwin}
          - {runner: macos-15, target: aarch64-apple-darwin}
          - {runner: windows-2025, target: x86_64-pc-windows-msvc}
    runs-on: ${{ matrix.runner }}
    env:
      TARGET: ${{ matrix.target }}
    steps:
      # Git on Windows would otherwise change the line endings of the script.
      - run: git config --global core.autocrlf false
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --target "$TARGET"
      - if: runner.os == 'Linux'
        run: sudo apt-get update -qq && sudo apt-get install -y -qq musl-tools
      # The script is called directly, because Windows may have no make.
      - run: deploy/dist command "$TARGET"
      - uses: actions/upload-artifact@v7
        with:
          name: command-${{ matrix.target }}
          path: dist/*.tar.gz
          if-no-files-found: error

  image:
    # Nothing is pushed until every command has been built.
    needs: command
    strategy:
      matrix:
        include:
          - {runner: ubuntu-24.04, arch: amd64}
          - {runner: ubuntu-24.04-arm, arch: arm64}
    runs-on: ${{ matrix.runner }}
    permissions:
      contents: read
      packages: write
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - run: docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
        env:
          GH_TOKEN: ${{ github.token }}
      - run: make dist STEP="push-image ${{ matrix.arch }}"

  publish:
    needs: image
    runs-on: ubuntu-24.04
    permissions:
      contents: write
      packages: write
    env:
      GH_TOKEN: ${{ github.token }}
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v8
        with:
          pattern: command-*
          merge-multiple: true
          path: dist
      - uses: azure/setup-helm@v5
        with:
          version: v4.2.0
      - run: |
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
          helm registry login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
      - run: make dist STEP=publish
