"""The interface between models and hardware."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from draftline_kernels.draw import Draw, Ranking
from draftline_kernels.host import free_memory, trim_heap
from draftline_kernels.ops import Matrix, Ops
from draftline_kernels.pending import Later, PendingRanking, RowLogprobs
from draftline_kernels.recurrent import StateCache, StateLayout
from draftline_kernels.step import Step

if TYPE_CHECKING:
    from torch import Tensor

    from draftline_kernels.fp8 import Weight

# A step with at most this many rows may be replayed as a CUDA graph, so the tensors that it reads must
# keep their addresses.
STEADY_ROWS = 512


class BackendError(Exception):
    """A backend cannot run here. The message is one line, with the cause and the remedy."""


@dataclass(frozen=True, slots=True)
class CacheLayout:
    """What some layers of a model keep in the KV cache for each token."""

    layers: int
    heads: int  # KV heads (kv_heads).
    key_width: int  # The head_dim of a key (key_dim).
    value_width: int  # The head_dim of a value (value_dim).
    group: int = 1  # The GQA group: how many query heads share one KV head.
    is_latent: bool = False  # MLA (is_mla): a value is the last elements of its key, so only keys are stored.
    window: int = 0  # If set, a row attends only to this many positions, its own included.

    @property
    def head_width(self) -> int:
        """Elements stored for one KV head: its key and, except with MLA, its value. This is not head_dim."""
        return self.key_width + (0 if self.is_latent else self.value_width)

    @property
    def values_per_slot(self) -> int:
        return self.layers * self.heads * self.head_width


@dataclass(frozen=True, slots=True)
class Precision:
    """The number formats of one model's weights and KV cache."""

    bits: int = 16  # Bits per weight: 16, 8 or 4. See `draftline_kernels.quantization`.
    prefers_fp16: bool = False  # Its checkpoint is fp16. A backend that has only bf16 rounds it.
    fp8_group: int = 0  # If set, FP8 weights stay as they are, with a scale for this many inputs.
    kv_cache_bits: int = 16  # 16, or 8 with an fp32 scale for each head's key and value.
    stored: str = ""  # If set, the checkpoint's own quantization is kept, and this is its name.

    @property
    def weight_bytes(self) -> float:
        """Bytes per weight, including its share of its group's scale."""
        if self.fp8_group:
            return 1 + 4 / self.fp8_group
        return 2 if self.bits == 16 else self.bits / 8 + 2 / 128 + (2 / 32 if self.bits == 4 else 0)

    @property
    def name(self) -> str:
        if self.stored or self.fp8_group:
            return self.stored or "fp8"
        return "16-bit" if self.bits == 16 else f"int{self.bits}"

    @property
    def kv_cache_name(self) -> str:
        return f"{self.kv_cache_bits}-bit KV cache"


class Cache(Protocol):
    """The paged KV cache, with one slot for each token. Slot `s` lies in block `s // block_size`."""

    def copy_slots(self, sources: Sequence[int], destinations: Sequence[int]) -> None:
        """Copy in every layer, reading all sources before writing any destination."""

    def read_block(self, block: int) -> NDArray[np.uint8]:
        """A copy of all that a block holds, in a layout that is the backend's own."""

    def write_block(self, block: int, data: NDArray[np.uint8]) -> None:
        """Fill a block with what `read_block` gave, in a KV cache of the same kind."""


class Backend(ABC):
    """Holds weights and KV caches, runs forward passes, and samples."""

    name: str
    precision = Precision()
    deterministic = True
    uses_host_memory = True
    is_asynchronous = False  # Its calls return before their work is done, and steps may have `device_tokens`.
    keeps_levels = True  # A quantized weight takes about as much memory as in its file.

    # Defaults that suit a CPU.
    max_default_blocks = 4096
    default_prompt_budget = 192  # Prefill tokens in one step (chunked prefill).
    default_draft_bits: int | None = 8  # Bits per weight of a draft model. `None` keeps the checkpoint's.
    chunk_weights = 2**21  # Read at a time, while loading.
    working_bytes = 512 * 2**20  # Activations, logits, and one weight as it is being loaded.

    def with_precision(self, precision: Precision) -> Self:
        backend = copy.copy(self)
        backend.precision = precision
        return backend

    @property
    def for_tables(self) -> Self:
        """This backend at 8 bits or more, for embeddings and the LM head: their errors reach the logits."""
        return self.with_precision(replace(self.precision, bits=max(8, self.precision.bits), fp8_group=0))

    @property
    def unrounded(self) -> Self:
        """This backend without quantization, for small but sensitive weights such as an MoE router's."""
        return self.with_precision(replace(self.precision, bits=16, fp8_group=0, stored=""))

    @property
    def description(self) -> str:
        """What, besides the release and the weights, decides the last bits of the logits."""
        return f"{self.name} ({self.precision.name}, {self.precision.kv_cache_name})"

    def working_bytes_for(self, layout: CacheLayout) -> int:
        """Bytes that a model with this KV cache layout needs on top of `working_bytes`."""
        return 0

    def free_memory(self) -> int:
        """Bytes left for weights and KV caches."""
        return free_memory()

    def release_working_memory(self) -> None:
        """Free the workspaces in host memory. Call it between steps: the next step allocates them again."""
        trim_heap()

    @property
    def weight_bytes(self) -> float:
        """Bytes that one weight takes once loaded."""
        return self.precision.weight_bytes

    @property
    @abstractmethod
    def cache_value_bytes(self) -> int:
        """Bytes that one element of a key or a value takes in a 16-bit KV cache."""

    def slot_bytes(self, layout: CacheLayout) -> int:
        """Bytes that one token takes in the KV cache."""
        if self.precision.kv_cache_bits == 16:
            return self.cache_value_bytes * layout.values_per_slot
        return layout.layers * layout.heads * (layout.head_width + 2 * 4)

    def matrix(self, weight: Weight) -> Matrix:
        """A copy of an [outputs, inputs] weight, for `linear` and `embed`."""
        return self.stack(1, lambda _: weight)

    def matrix_in_chunks(self, outputs: int, chunks: Iterable[Weight]) -> Matrix:
        """As `matrix`, from consecutive rows, so that a large weight is never in memory twice.

        Each chunk but the last has a multiple of `IMPORTANCE_OUTPUTS` rows.
        """
        from draftline_kernels.fp8 import concatenated

        return self.matrix(concatenated(list(chunks)))

    @abstractmethod
    def stack(self, count: int, weight_at: Callable[[int], Weight]) -> Matrix:
        """Copies of weights of one size and kind. They are asked for one at a time, to spare memory."""

    @abstractmethod
    def constant(self, values: Tensor) -> Tensor:
        """An fp32 copy of a bias, a norm's weight or a RoPE table."""

    @abstractmethod
    def cache(self, layout: CacheLayout, blocks: int, block_size: int) -> Cache:
        """Allocate a KV cache. Its slots are uninitialized."""

    def state_cache(self, layout: StateLayout, states: int, entries: int) -> StateCache:
        """Allocate recurrent states and log entries. They are uninitialized."""
        raise BackendError(f"the {self.name} backend has no recurrent layers: choose another --backend")

    @abstractmethod
    def compile(
        self, forward: Callable[[Ops[Any]], Any], cache: Any, window_cache: Any = None, states: Any = None
    ) -> Callable[[Step], Tensor]:
        """Turn a forward pass into a function from a step to fp32 logits, [outputs, vocabulary].

        `forward` must make the same calls every time. The logits last until the next step.
        The layers of `window_cache`, which have a sliding window, are numbered after those of `cache`.
        """

    @abstractmethod
    def sample(self, logits: Tensor, draws: Sequence[Draw], ranks: int) -> Ranking:
        """The `ranks` best tokens (top_n) of each row, as `draftline_kernels.draw` defines them."""

    def start_sampling(self, logits: Tensor, draws: Sequence[Draw], top_n: int) -> PendingRanking:
        """As `sample`, without waiting."""
        token_ids, confidences = (
            np.array(each).reshape(-1, top_n) for each in self.sample(logits, draws, top_n)
        )
        return PendingRanking(token_ids[:, 0], lambda: (token_ids, confidences))

    def top_logits(self, logits: Tensor, top_n: int) -> Later[tuple[NDArray[np.int64], NDArray[np.float32]]]:
        """The tokens with each row's highest logits, and those logits, highest first. Only for drafts."""
        values, tokens = logits.topk(top_n)
        return lambda: (tokens.numpy(), values.numpy())

    def logprobs(self, logits: Tensor, tops: Mapping[int, int], token_ids: Any) -> RowLogprobs:
        """For the rows in `tops`, which has their numbers of alternatives. It lasts until the next step.

        `token_ids` has a token for every row of the logits, as `indices` or a `PendingRanking` gives them.
        """

        def of_row(row: int) -> tuple[float, list[tuple[int, float]]]:
            # A copy of one row, so that neither the batch nor its alignment can change the order of the sum.
            logprobs = logits[row].clone().log_softmax(0)
            values, tokens = logprobs.topk(min(tops[row], len(logprobs)))
            return float(logprobs[token_ids[row]]), list(zip(tokens.tolist(), values.tolist(), strict=True))

        return of_row

    def indices(self, values: Sequence[int] | NDArray[np.integer]) -> Tensor:
        """For indexing the backend's tensors. Indexing with a list would wait for the device."""
        import torch

        return torch.from_numpy(np.array(values, np.int64))

    def mark(self) -> Callable[[], bool]:
        """For any thread: tells if the work started so far is done. Both raise if the device has failed."""
        return lambda: True

    def wait(self) -> None:  # noqa: B027
        """Return once all work that was started is done."""
