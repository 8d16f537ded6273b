"""The interface of a drafter. Nothing that a drafter does can change a request's tokens."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple, Protocol

from draftline_engine.sampling import Sampler
from draftline_engine.tree import Tree


class DraftOrder(NamedTuple):
    request_id: Hashable
    tokens: Sequence[int]  # All that is committed. From one order to the next it only grows.
    cache_salt: str
    sampler: Sampler  # Ranking candidates under the target's noise is what makes them match.
    depth: int


class Drafter(Protocol):
    def propose(self, orders: Sequence[DraftOrder]) -> list[Tree | None]:
        """For each order, a tree of the target's ids below its newest token.

        A bare root abstains. `None` says that the drafter is still catching up, and is worth asking again.
        """

    def release(self, request_id: Hashable) -> None:
        """Forget a request that has ended or was preempted, if it is known."""


class NoDrafter:
    def propose(self, orders: Sequence[DraftOrder]) -> list[Tree | None]:
        return [Tree(order.tokens[-1]) for order in orders]

    def release(self, request_id: Hashable) -> None:
        pass
