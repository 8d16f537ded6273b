"""A backend that computes nothing. Its modelled device runs beside the host, on the wall clock."""

import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from draftline_kernels import Backend, CacheLayout, Draw, Ranking, Step
from draftline_kernels.pending import Later, PendingRanking
from draftline_kernels.triton.inputs import Inputs, LaunchSizes
from draftline_kernels.triton.tiling import Tiling

LAUNCH_SECONDS = 10e-6
# What the triton backend enqueues for each call: uploads, kernels or a graph, and copies to the host.
PASS_LAUNCHES, COPY_LAUNCHES, SAMPLING_LAUNCHES, TOP_LOGITS_LAUNCHES = 2, 3, 6, 3
VOCABULARY = 256
RIGHT_IN_TEN = 7


class Costs(NamedTuple):
    """In seconds."""

    each_pass: float
    each_row: float
    each_slot: float


TARGET, DRAFTER = Costs(6e-3, 27e-6, 44e-9), Costs(1e-3, 4e-6, 11e-9)
TARGET_LAYERS = 2  # The draft model has one, which is how its KV cache tells them apart.


class Device:
    def __init__(self) -> None:
        self.busy_seconds = 0.0
        self.waits = 0
        self._free_at = self._waited_until = 0.0

    def launch(self, launches: int, seconds: float = 0) -> None:
        _spin_until(time.perf_counter() + launches * LAUNCH_SECONDS)
        self._free_at = max(self._free_at, time.perf_counter()) + seconds
        self.busy_seconds += seconds

    def wait(self) -> None:
        self.waits += 1
        _spin_until(self._free_at)
        self._waited_until = self._free_at

    def later(self, result: Any) -> Later[Any]:
        ready_at = self._free_at

        def fetch() -> Any:
            if self._waited_until < ready_at:
                self.wait()
            return result

        return fetch


class ModelledCache:
    def __init__(self, device: Device, costs: Costs) -> None:
        self.costs = costs
        self._device = device

    def copy_slots(self, sources: Sequence[int], destinations: Sequence[int]) -> None:
        np.array([sources, destinations])
        self._device.launch(COPY_LAUNCHES)


class ModelledBackend(Backend):
    """It packs each step and each row's settings as the triton backend does, so that work is counted too."""

    name = "modelled"
    is_asynchronous = True
    cache_value_bytes = 0
    default_prompt_budget = 2048

    def __init__(self) -> None:
        self.device = Device()

    def stack(self, count: int, weight_at: Any) -> None:
        return None

    def constant(self, values: Tensor) -> Tensor:
        return values

    def cache(self, layout: CacheLayout, blocks: int, block_size: int) -> Any:
        return ModelledCache(self.device, TARGET if layout.layers == TARGET_LAYERS else DRAFTER)

    def compile(self, forward: Any, cache: ModelledCache, *others: Any) -> Callable[[Step], Tensor]:
        tiling, buffer = (
            Tiling(4, 64, 64, 3, 66, 16, deterministic=False),
            torch.empty(2**20, dtype=torch.int32),
        )
        inputs = [Inputs(buffer, LaunchSizes.for_any_step(2**bits, tiling), tiling) for bits in range(13)]
        logits, costs = torch.zeros(4096, VOCABULARY), cache.costs

        def run(step: Step) -> Tensor:
            rows, slots = len(step.token_ids), int(step.lengths.sum())
            inputs[(rows - 1).bit_length()].load(step)
            self.device.launch(
                PASS_LAUNCHES, costs.each_pass + rows * costs.each_row + slots * costs.each_slot
            )
            return logits[: len(step.output_rows)]

        return run

    def wait(self) -> None:
        self.device.wait()

    def start_sampling(self, logits: Tensor, draws: Sequence[Draw], top_n: int) -> PendingRanking:
        """The target's token follows from the seed and the position. Only a drafter is asked for several."""
        keys = np.array([(d.seed, d.position, d.top_k) for d in draws], np.int64).reshape(-1, 3)
        np.array([(d.temperature, d.top_p, d.min_p) for d in draws], np.float64)
        self.device.launch(SAMPLING_LAUNCHES)
        mixed = _mixed(keys[:, 0], keys[:, 1])
        is_wrong = (mixed // VOCABULARY % 10 >= RIGHT_IN_TEN) * (top_n > 1)
        tokens = ((mixed + is_wrong)[:, None] + np.arange(top_n)) % VOCABULARY
        confidences = np.tile([0.7, 0.02, 0.01][:top_n], (len(draws), 1))
        return PendingRanking(torch.from_numpy(tokens[:, 0]).int(), self.device.later((tokens, confidences)))

    def sample(self, logits: Tensor, draws: Sequence[Draw], ranks: int) -> Ranking:
        tokens, confidences = self.start_sampling(logits, draws, ranks).result()
        return Ranking(tokens.tolist(), confidences.tolist())

    def top_logits(self, logits: Tensor, top_n: int) -> Later[Any]:
        self.device.launch(TOP_LOGITS_LAUNCHES)
        tokens = np.tile(np.arange(top_n), (len(logits), 1))
        return self.device.later((tokens, np.zeros(tokens.shape, np.float32)))


def _mixed(seeds: NDArray[np.int64], positions: NDArray[np.int64]) -> NDArray[np.int64]:
    bits = (seeds * 1_000_003 + positions) * 0x2545F4914F6CDD1D
    mixed: NDArray[np.int64] = ((bits ^ bits >> 29) * 0x2545F4914F6CDD1D) >> 32 & 0x7FFFFFFF
    return mixed


def _spin_until(moment: float) -> None:
    while time.perf_counter() < moment:
        pass
