"""Why the server, and not the request, is the cause of a failure."""


class Overloaded(Exception):
    """The queue is full."""


class Unavailable(Exception):
    """The server is loading or draining, or has lost its engine."""


class ModelFault(Exception):
    """The model could not produce a token."""


class Fatal(Exception):
    """A command cannot go on. The message is one line, with the cause and the remedy."""
