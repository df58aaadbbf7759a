"""The errors that llmc raises on purpose. Each message names the cause and the remedy."""


class Error(Exception):
    """A fault of llmc's or of a vendor's tool, and the base of every other llmc error."""

    exit_code = 1


class InputError(Error):
    """A bad option, file or prompt."""

    exit_code = 2


class UnsupportedError(InputError):
    """A valid model or request that llmc, or the chosen target, cannot handle."""


class QualityError(Error):
    """A check on the numbers failed."""

    exit_code = 3
