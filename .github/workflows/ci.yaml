# Runs the tests, and publishes a release on a tag. The logic is in xtask; see docs/releases.md.
name: ci

on:
  pull_request:
  push:
    branches: [main]
    tags: ["v*"]
  # Builds and checks a release, and publishes nothing.
  workflow_dispatch:

permissions:
  contents: read

env:
  RUSTUP_TOOLCHAIN: "1.95.0"

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    # xtask takes its tools and test kernels from Debian 12. The lab makes namespaces and cgroups.
    container:
      image: rust:1.95.0-bookworm
      options: --privileged --cgroupns=host --init
    steps:
      - uses: actions/checkout@v5
        with:
          # The last release is built from history.
          fetch-depth: 0
          persist-credentials: false
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: cargo xtask test

  plugin:
    strategy:
      matrix:
        include:
          - target: x86_64-apple-darwin
            runner: macos-latest
          - target: aarch64-apple-darwin
            runner: macos-latest
          - target: x86_64-pc-windows-msvc
            runner: windows-latest
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    env:
      # So that Windows needs no Visual C++ runtime.
      CARGO_TARGET_X86_64_PC_WINDOWS_MSVC_RUSTFLAGS: -Ctarget-feature=+crt-static
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: rustup toolchain install ${{ env.RUSTUP_TOOLCHAIN }} --profile minimal --no-self-update --target ${{ matrix.target }}
      - run: cargo build --locked --release --package kubectl-overlay --target ${{ matrix.target }}
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.target }}
          path: |
            target/${{ matrix.target }}/release/kubectl-overlay
            target/${{ matrix.target }}/release/kubectl-overlay.exe
          if-no-files-found: error

  dist:
    if: github.ref_type == 'tag' || github.event_name == 'workflow_dispatch'
    needs: plugin
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    container: rust:1.95.0-bookworm
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - uses: actions/download-artifact@v5
        with:
          pattern: "*-*-*"
          path: target/plugins
      - run: cargo xtask dist --plugins target/plugins --check
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: |
            target/dist
            !target/dist/rootfs*/**
          if-no-files-found: error

  publish:
    if: github.ref_type == 'tag' && github.event_name == 'push'
    needs: [test, dist]
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    permissions:
      contents: write
      packages: write
    env:
      OVERLAY_REGISTRY: ${{ vars.REGISTRY || 'ghcr.io' }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --no-self-update
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - uses: actions/download-artifact@v5
        with:
          name: dist
          path: target/dist
      - uses: docker/login-action@v3
        with:
          registry: ${{ env.OVERLAY_REGISTRY }}
          username: ${{ vars.REGISTRY_USER || github.actor }}
          # GitHub's own token goes to no other registry.
          password: ${{ secrets.REGISTRY_TOKEN || (env.OVERLAY_REGISTRY == 'ghcr.io' && github.token) || '' }}
      - run: cargo xtask publish
      - run: gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes target/publish/*
        env:
          GH_TOKEN: ${{ github.token }}
