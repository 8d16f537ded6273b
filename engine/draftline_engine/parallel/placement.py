"""Where this process stands among the ranks."""

import os
from typing import NamedTuple

from draftline_engine.errors import LoadError
from draftline_engine.settings import EngineSettings

# As torchrun sets them.
VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")


class Placement(NamedTuple):
    rank: int
    ranks: int
    local_rank: int  # Among those on this machine.
    local_ranks: int
    starts_others: bool

    @classmethod
    def of(cls, settings: EngineSettings, insist: bool = False) -> "Placement":
        """Unless told to `insist`, an engine of one rank ignores torchrun: it may be part of a larger job."""
        ranks = settings.tensor_parallel
        if (ranks == 1 and not insist) or not all(os.environ.get(name, "").isdecimal() for name in VARIABLES):
            return cls(0, ranks, 0, ranks, starts_others=True)
        rank, started, local_rank, local_ranks = (int(os.environ[name]) for name in VARIABLES)
        if started != ranks:
            raise LoadError(
                f"torchrun started {started} ranks: pass --tensor-parallel {started}, not {ranks}"
            )
        return cls(rank, ranks, local_rank, local_ranks, starts_others=False)
