"""Plans an export, drives it, and writes the bundle."""
