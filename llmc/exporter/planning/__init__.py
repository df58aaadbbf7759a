"""What an export will write and need, and whether it fits, worked out before any weight is read."""
