name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  linux:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      - run: ./dev test
      - run: ./dev test-sanitizers
      - run: ./dev test-packages
      - run: ./dev lint

  cuda-mock:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      - run: ./dev test-cuda-mock

  # What a user has: Python, a compiler and PyPI.
  pip:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04-arm, windows-2022]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: python -m pip install ".[test]"
      - run: python examples/train_digits.py

  windows:
    runs-on: windows-2022
    timeout-minutes: 60
    defaults:
      run:
        shell: bash -el {0}
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
        with:
          environment-name: ringloader
          init-shell: bash
          create-args: >-
            --channel conda-forge python=3.12 pytorch=2.13.*=cpu* torchvision numpy pillow
            scikit-learn cloudpickle cmake libboost-headers catch2 pybind11 pytest pytest-timeout
            hypothesis psutil lightning accelerate transformers datasets monai
            tabulate tqdm wrapt python-xxhash
      - name: Build with MSVC
        run: |
          cmake -S . -B build/msvc -DRINGLOADER_PYTHON=ON -DRINGLOADER_TORCH=ON \
            -DCMAKE_PREFIX_PATH="$CONDA_PREFIX/Library" -DPython_EXECUTABLE="$CONDA_PREFIX/python.exe"
          cmake --build build/msvc --config Release --parallel
      - run: ctest --test-dir build/msvc --build-config Release --output-on-failure
      - run: python -m pytest
        env:
          PYTHONPATH: ${{ github.workspace }}/python
