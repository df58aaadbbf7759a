"""The `llmc` command."""
