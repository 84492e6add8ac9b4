"""The package's exceptions."""

MAX_ERROR_LINE_LENGTH = 200


class InvalidInputError(ValueError):
    """An input that the user can correct. The message is one line, and names the cause."""


class UnreadableImageError(InvalidInputError):
    """An image file is missing, damaged or exceeds a size limit."""


class DownloadError(InvalidInputError):
    """A model is neither on disk nor downloadable."""


class ModelLoadError(InvalidInputError):
    """A model's files are damaged, or are not of the expected architecture."""


class BudgetExceededError(InvalidInputError):
    """A required render does not fit in `budget`."""


class EditError(Exception):
    """No edit reduces the count error of the image. The message is a clause that completes "because"."""


class GradientUnavailableError(NotImplementedError):
    """The model or the counter cannot give a correct gradient."""


def get_first_line(error: BaseException) -> str:
    """Return the first line of the message of `error`, or its class name if the message is empty."""
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return lines[0][:MAX_ERROR_LINE_LENGTH]


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` is a failed allocation. Only CUDA has an exception class for that."""
    message = str(error).lower()
    return "MemoryError" in type(error).__name__ or "out of memory" in message or "can't allocate memory" in message
