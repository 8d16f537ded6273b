"""The two ways in which the engine refuses."""


class InvalidRequest(ValueError):
    """The message starts with the field at fault, and says what is allowed."""


class LoadError(Exception):
    """The engine cannot start. The message is one line, with the cause and the remedy."""


def first_line(error: BaseException) -> str:
    """Another library's error, short enough to quote."""
    first, *rest = [line.strip() for line in str(error).strip().splitlines()] or [type(error).__name__]
    return " ".join([first, *rest[:1]] if first.endswith(":") else [first])[:300].rstrip(".")
