# Exports a bundle for each recipe, fails on a size or quality regression, and keeps the bundles as artifacts.
# Copy it to .github/workflows/, then fill in LLMC_SOURCE and the matrix.
name: Export models

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

env:
  # A git URL pinned to a commit (git+https://HOST/OWNER/llmc.git@COMMIT), or a folder of this repository (./llmc).
  # Never install the bare name: on PyPI it belongs to an unrelated project.
  LLMC_SOURCE: ""
  LLMC_CACHE: ${{ github.workspace }}/.cache/llmc
  HF_HUB_CACHE: ${{ github.workspace }}/.cache/hub

jobs:
  export:
    name: ${{ matrix.name }}
    runs-on: ubuntu-latest
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        # `recipe` is a name from `llmc recipes`, or a file of this repository. `extras` are what its targets need.
        include:
          - name: onnx
            recipe: smollm2-135m
            max-size: 105MB
            max-kl: "0.15"
          - name: executorch
            recipe: smollm2-135m-executorch
            extras: executorch
            max-size: 150MB
            max-kl: "0.2"
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false

      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"

      - name: Install llmc
        env:
          EXTRAS: ${{ matrix.extras }}
        run: |
          case "$LLMC_SOURCE" in
            git+*) requirement="llmc${EXTRAS:+[$EXTRAS]} @ $LLMC_SOURCE" ;;
            ./* | /*) requirement="$LLMC_SOURCE${EXTRAS:+[$EXTRAS]}" ;;
            *) echo "::error::Set LLMC_SOURCE to a git+ URL, or to a path that starts with ./"; exit 2 ;;
          esac
          pip install torch==2.13.0 --index-url https://download.pytorch.org/whl/cpu
          pip install "$requirement"

      # llmc keys its entries by content, so the newest cache is always safe to start from.
      - name: Restore the model and finished work
        uses: actions/cache/restore@v5
        with:
          path: .cache
          key: llmc/${{ matrix.name }}/${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: llmc/${{ matrix.name }}/

      - name: Export
        timeout-minutes: 100 # short of the job's limit, so that there is time to save the cache
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }} # for gated models only
          RECIPE: ${{ matrix.recipe }}
          MAX_SIZE: ${{ matrix.max-size }}
          MAX_KL: ${{ matrix.max-kl }}
        run: llmc export -r "$RECIPE" -o bundle --max-size "$MAX_SIZE" --max-kl "$MAX_KL" --max-memory 6GiB

      - name: Upload the bundle
        uses: actions/upload-artifact@v6
        with:
          name: bundle-${{ matrix.name }}
          path: bundle
          compression-level: 0
          if-no-files-found: error

      # Also after a failure or a timeout: the next run goes on from the layers that were finished.
      - name: Prune the cache
        id: prune
        if: always()
        run: llmc cache prune --max-size 3GB

      - name: Save the cache
        if: always() && steps.prune.outcome == 'success'
        uses: actions/cache/save@v5
        with:
          path: .cache
          key: llmc/${{ matrix.name }}/${{ github.run_id }}-${{ github.run_attempt }}
