"""Text that a grammar forces is a draft that costs nothing and is never wrong."""

from collections.abc import Iterator

from draftline_engine.speculation.arrays import Ints
from draftline_engine.speculation.calibration import CONSTRAINT
from draftline_engine.speculation.draft import NO_GUESSES, DraftBatch, Guesses
from draftline_engine.speculation.drafter import Drafter

LIKELY = 0.9  # A first guess, which calibration corrects.


class ConstraintDrafter(Drafter):
    name = CONSTRAINT

    def applies_to(self, drafts: DraftBatch) -> bool:
        return bool(drafts.is_guided.any())

    def guess(self, drafts: DraftBatch, nodes: Ints) -> Guesses:
        if not self.applies_to(drafts):
            return NO_GUESSES
        return Guesses.of(_guesses(drafts, nodes[drafts.is_guided[drafts.owners[nodes]]]))


def _guesses(drafts: DraftBatch, nodes: Ints) -> Iterator[tuple[int, int, float]]:
    for node in nodes.tolist():
        if not (guide := drafts.guide_at(node)):
            continue
        if (token := guide.forced) is not None:
            yield node, token, 1.0
        elif (token := guide.likely) is not None:
            yield node, token, LIKELY
