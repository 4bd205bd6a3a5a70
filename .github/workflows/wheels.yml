# Builds a wheel for each Python, and the source archive, and keeps them with the run. It publishes nothing.
# [tool.cibuildwheel] in pyproject.toml chooses the wheels and their check.
name: Wheels

on:
  push:
    tags: ["v*"]
  pull_request:
    paths: [pyproject.toml, setup.py, "**.c", .ci/check_wheel.py, .github/workflows/wheels.yml]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: python -m pip install build "cibuildwheel>=4.4,<5"
      - run: python -m cibuildwheel --output-dir dist
      - run: python -m build --sdist
        if: matrix.runner == 'ubuntu-24.04'
      - uses: actions/upload-artifact@v4
        with:
          name: headrace-${{ matrix.runner }}
          path: dist/
          if-no-files-found: error
