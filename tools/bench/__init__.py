"""Measures llmc beside its peers, and writes the tables and charts of the docs."""
