"""The errors that llmc raises on purpose. Each message names the cause and the remedy."""


class Error(Exception):
    """The base of every llmc error. Raised directly when llmc itself or a vendor's tool fails."""

    exit_code = 1


class InputError(Error):
    """A bad option, file or prompt."""

    exit_code = 2


class UnsupportedError(InputError):
    """A valid model or request that llmc, or the chosen target, cannot handle."""


class QualityError(Error):
    """An accuracy check failed."""

    exit_code = 3
