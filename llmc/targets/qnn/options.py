"""The options that the Qualcomm targets add. This module imports nothing heavy."""

from llmc.inputs.target_options import Option
from llmc.runtime.qnn_modes import FINALIZATION_MODES, PERFORMANCE_MODES

SHARE_WEIGHTS = Option(
    "share_weights",
    "One NPU binary for all shapes, or a self-contained one for each. [default: shared]",
    bool,
    default=True,
    only_warns=True,
)
HTP_PERFORMANCE = Option(
    "htp_performance",
    "The clock and power profile of Qualcomm's NPU while the model runs. [default: burst]",
    default="burst",
    choices=PERFORMANCE_MODES,
    metavar="MODE",
)
HTP_FINALIZATION = Option(
    "htp_finalization",
    "How much Qualcomm's compiler optimizes a graph: 1 to 3, or 0 for its own default. [default: 3]",
    default="3",
    choices=FINALIZATION_MODES,
    metavar="N",
)
OPTIONS = (SHARE_WEIGHTS, HTP_PERFORMANCE, HTP_FINALIZATION)
