name: CI

on:
  push:
    branches: [main]
  release:
    types: [published]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  lint:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: make lint

  wheel:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - uses: mamba-org/setup-micromamba@v2
      - run: make wheel
      - uses: actions/upload-artifact@v7
        with:
          name: wheel
          path: dist/*.whl

  aarch64:
    runs-on: ubuntu-24.04-arm
    steps:
      - uses: actions/checkout@v6
      - run: make build
        env:
          PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu

  test:
    needs: wheel
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.10", torch: "2.10.0" }
          - { python: "3.10", torch: "2.11.0" }
          - { python: "3.11", torch: "2.12.1" }
          - { python: "3.11", torch: "2.13.0" }
          - { python: "3.12", torch: "2.14.1" }
          - { python: "3.12", torch: "2.15.0" }
          - { python: "3.13", torch: "2.16.0" }
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - uses: actions/download-artifact@v8
        with:
          name: wheel
          path: dist
      - name: Install the wheel in place of the sources
        env:
          PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
        run: |
          rm -r torch_lrn_bn
          python -m pip install 'pip>=25.1'
          python -m pip install --group build --group test 'torch==${{ matrix.torch }}' dist/*.whl
      - run: python -m pytest -n auto --dist loadfile
        env:
          OMP_WAIT_POLICY: PASSIVE

  release:
    if: github.event_name == 'release'
    needs: test
    runs-on: ubuntu-latest
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v8
        with:
          name: wheel
          path: dist
      - run: gh release upload "$GITHUB_REF_NAME" dist/*.whl --repo "$GITHUB_REPOSITORY"
        env:
          GH_TOKEN: ${{ github.token }}
