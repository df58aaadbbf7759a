"""Names this machine's Qualcomm chip. Its driver may take another chip's binary, and then give wrong results."""

from __future__ import annotations

import os
import re
import sys
from pathlib import Path

from llmc.errors import InputError
from llmc.runtime.engines.qnn_support import CHIPS

CHIP_VARIABLE = "LLMC_QNN_SOC"
_LINUX_NAME_FILE = Path("/sys/devices/soc0/machine")
# Laptops give a product name. These are the Snapdragon X Elite, and the X Plus with 10 cores.
_PRODUCTS = {r"x1e\d{5}|x1p6\d{4}": "sc8380xp"}


def present_chip() -> str | None:
    """Returns the chip's name as `--soc` spells it, or None if it is not known to be one of those."""
    if named := os.environ.get(CHIP_VARIABLE, "").strip().lower():
        if named not in CHIPS:
            raise InputError(f"{CHIP_VARIABLE} is {named!r}. Set it to one of {', '.join(CHIPS)}, or unset it.")
        return named
    patterns = {chip: chip for chip in CHIPS} | _PRODUCTS
    name = _system_name().lower()
    return next((chip for pattern, chip in patterns.items() if re.search(rf"\b(?:{pattern})\b", name)), None)


def _system_name() -> str:
    try:
        if sys.platform == "win32":
            import winreg

            with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, r"HARDWARE\DESCRIPTION\System\CentralProcessor\0") as key:
                return str(winreg.QueryValueEx(key, "ProcessorNameString")[0])
        return _LINUX_NAME_FILE.read_text(errors="replace")
    except OSError:
        return ""
