"""Runs bundles. Imports neither torch, transformers nor the compiler."""
