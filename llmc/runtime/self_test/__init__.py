"""`llmc verify --self-test`: replays the probe that a bundle carries, with no torch and no source model."""
