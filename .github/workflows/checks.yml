name: checks

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

env:
  PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu # no runner has a GPU

# The real images are not in the repository, so the tests that need them skip here. .ci/run runs those too.
jobs:
  newest:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - run: make lint test
      - run: .venv/bin/python -m pytest -q tests/test_pretend_gpu.py
      - run: .venv/bin/python -m pytest -q tests/test_notebooks.py -k as_it_stands

  kaggle-versions:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0 # tests/test_released.py takes the released code from the history
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: pip install -r requirements-kaggle.txt -r requirements.txt -r requirements-dev.txt -r requirements-frameworks.txt
      - run: python -m pytest -q

  # Publishing waits for this job alone, so that a new release of some library cannot hold the notebooks back.
  bundles:
    runs-on: ubuntu-latest
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: pip install pytest hypothesis jupytext
      - run: python -m pytest -q tests/test_kaggle_bundle.py -m "not slow"

  notebooks:
    name: publish the bundled notebooks
    if: github.ref == 'refs/heads/main'
    needs: [bundles]
    runs-on: ubuntu-latest
    concurrency: notebooks
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: python -m kitlib bundle --out dist/kaggle # needs only the standard library
      - name: Replace the files of the release "notebooks"
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          gh release view notebooks >/dev/null 2>&1 || gh release create notebooks --title "Notebooks for Kaggle" --notes ""
          gh release upload notebooks dist/kaggle/*/*.ipynb --clobber
          gh release edit notebooks --notes "Built from $GITHUB_SHA. On Kaggle: Create > Notebook, then File > Import Notebook."
