"""What the server and its engine process say to each other: pickles, over a private socket pair."""

import pickle
import struct
from dataclasses import dataclass

from draftline_engine import Candidates, Limits, Request, Stats, Tokenizer, Update

HEADER = struct.Struct("<Q")


@dataclass(frozen=True, slots=True)
class Add:
    request: Request
    candidates: Candidates | None = None
    queue_key: str = ""  # Whose turn the request takes on the worker's threads.


@dataclass(frozen=True, slots=True)
class Propose:
    request: Request
    lookahead_k: int | None
    queue_key: str = ""


@dataclass(frozen=True, slots=True)
class Cancel:
    pass


@dataclass(frozen=True, slots=True)
class Leave:
    """The server's last message, if it has drained and there are other ranks to dismiss."""


# After the settings, the server sends commands, each beside the id of its request.
Command = Add | Propose | Cancel


@dataclass(frozen=True, slots=True)
class Loaded:
    """The engine's first message, unless that is a `LoadError` or `Fatal`."""

    tokenizer: Tokenizer
    limits: Limits
    backend: str
    arithmetic: str
    stats: Stats


@dataclass(frozen=True, slots=True)
class Stepped:
    updates: list[Update]
    stats: Stats
    newest_id: int  # Of the requests that the worker has taken.
    num_preparing: int  # Requests that the engine does not have yet, such as those that need a compile.


@dataclass(frozen=True, slots=True)
class Logged:
    """A line for the server's log."""

    level: int
    event: str
    fields: dict[str, object]


def frame(message: object) -> bytes:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return HEADER.pack(len(body)) + body
