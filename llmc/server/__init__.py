"""`llmc serve`: OpenAI's HTTP API over one session. It needs the `serve` extra, and neither torch nor transformers."""
