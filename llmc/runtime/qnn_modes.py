"""The QNN provider's modes. Export options list them, so they stay out of `engines`, which loads NumPy."""

PERFORMANCE_MODES = (
    "burst",
    "sustained_high_performance",
    "high_performance",
    "balanced",
    "low_balanced",
    "high_power_saver",
    "power_saver",
    "low_power_saver",
    "extreme_power_saver",
    "default",
)
FINALIZATION_MODES = ("0", "1", "2", "3")
