# Lints and tests each change. A release runs this first.
name: Test

on:
  push:
    branches: ["**"]
  pull_request:
  workflow_call:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        # The oldest and the newest that are supported.
        kubernetes: [1.30.3, 1.36.2]
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    env:
      KUBERNETES_VERSION: ${{ matrix.kubernetes }}
      RUSTUP_TOOLCHAIN: "1.95"
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --component rustfmt,clippy
      # Real kubelets need root. The runner's conda is hidden, because conda-forge lacks the newest Kubernetes.
      - run: |
          sudo rm -f /usr/bin/conda
          sudo --preserve-env env "PATH=$PATH" "HOME=$HOME" .ci/run
