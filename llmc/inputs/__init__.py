"""What users hand to llmc: options, recipes and text files. Nothing here imports torch."""
