"""Gathers what each layer declares that it caches into a model's KV caches and recurrent state."""

from collections.abc import Sequence
from dataclasses import replace

from draftline_engine.errors import Unsupported
from draftline_kernels import CacheLayout
from draftline_kernels.recurrent import StateLayout


class LayerCaches:
    """One cache for the layers with full attention, and one for those with a window or a recurrent state."""

    def __init__(self, declared: Sequence[CacheLayout | StateLayout | None]) -> None:
        """Each layout is for one layer. `None` stands for a layer that caches nothing of its own."""
        paged = {index: layout for index, layout in enumerate(declared) if isinstance(layout, CacheLayout)}
        full = {index: layout for index, layout in paged.items() if not layout.window}
        windowed = {index: layout for index, layout in paged.items() if layout.window}
        recurrent = {
            index: layout for index, layout in enumerate(declared) if isinstance(layout, StateLayout)
        }
        if recurrent and (windowed or not full):
            raise Unsupported("recurrent layers beside a sliding window, or with no layer of full attention")
        if not paged:
            raise Unsupported("no layers or no positions")
        if any(len(set(layers.values())) > 1 for layers in (full, windowed, recurrent)):
            raise Unsupported("layers of one type whose heads or windows differ")
        # The first cache is there even with no layers, since its blocks give a request's length its limit.
        self.layouts = [replace(next(iter((full or windowed).values())), layers=len(full), window=0)]
        if windowed:
            self.layouts.append(replace(next(iter(windowed.values())), layers=len(windowed)))
        self.state_layout = next((replace(each, layers=len(recurrent)) for each in recurrent.values()), None)
        # From a layer's index to its number in the caches, or among the recurrent layers, as `Ops` takes it.
        self.numbers = {
            index: number for layers in ([*full, *windowed], recurrent) for number, index in enumerate(layers)
        }
