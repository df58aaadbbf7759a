name: Test

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false

      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"

      - name: Cache packages and test models
        uses: actions/cache@v5
        with:
          path: |
            ~/.cache/pip
            ~/.cache/huggingface/hub
          key: test-${{ hashFiles('pyproject.toml', 'constraints.txt') }}
          restore-keys: test-

      - run: .ci/run
