"""Compares written bundles with their source model. Importing this package needs no torch."""
