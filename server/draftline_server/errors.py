"""The causes of a failure, other than what a request asks for."""


class Unauthenticated(Exception):
    """The call has no token that the server knows."""


class Overloaded(Exception):
    """The queue is full."""


class Unavailable(Exception):
    """The server is loading or draining, or has lost its engine."""


class ModelFault(Exception):
    """The engine could not produce a token."""


class Fatal(Exception):
    """A command cannot go on. The message is one line, with the cause and the remedy."""
