"""The two ways in which the engine refuses."""


class InvalidRequest(ValueError):
    """The message starts with the field at fault, and says what is allowed."""


class LoadError(Exception):
    """The engine cannot start. The message is one line, with the cause and the remedy."""


def first_line(error: BaseException) -> str:
    """Another library's error, short enough to quote."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)[:300].rstrip(".")
