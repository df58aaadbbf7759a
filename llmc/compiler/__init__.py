"""The IR, tracing, checkpoints, the interpreter and the pass pipeline."""
