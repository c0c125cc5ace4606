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
    steps:
      - run: apt-get update && apt-get install --yes git make python3-dev python3-venv
      - uses: actions/checkout@v4
      - run: .ci/run
