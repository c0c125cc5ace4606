name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-latest
    container: nvidia/cuda:13.0.0-devel-ubuntu24.04
    timeout-minutes: 90
    env:
      # The runner has no GPU, and too little disk for the parts of .ci/run that install torch's
      # CUDA build: virtual-gpu, costs, oldest and newest.
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
      SAFEQ_CUDA_ARCHS: 80 90 120 ptx
    steps:
      - run: apt-get update && apt-get install --yes git make python3-dev python3-venv
      - uses: actions/checkout@v4
      - run: make lint test test-slow sanitize
