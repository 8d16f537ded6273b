"""The `triton` backend: 16-bit or quantized weights and KV cache, 16-bit activations, fp32 sums."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np
import torch
import triton
from numpy.typing import NDArray
from torch import Tensor

from draftline_kernels.backend import STEADY_ROWS, Backend, BackendError, CacheLayout
from draftline_kernels.draw import NO_TOKEN, Draw, Ranking
from draftline_kernels.fp8 import Weight
from draftline_kernels.ops import Ops
from draftline_kernels.pending import Later, PendingRanking, RowLogprobs
from draftline_kernels.recurrent import NONE, StateLayout
from draftline_kernels.step import Step
from draftline_kernels.triton import sampling
from draftline_kernels.triton.attention import has_wide_heads
from draftline_kernels.triton.kv_cache import TritonKvCache
from draftline_kernels.triton.logprobs import logprobs_on_device
from draftline_kernels.triton.matrix import Matrix
from draftline_kernels.triton.recurrent import TritonStates
from draftline_kernels.triton.runner import Runner
from draftline_kernels.triton.tiling import MAX_SPLITS, Tiling
from draftline_kernels.triton.transfers import Downloads, upload
from draftline_kernels.triton.tuning import current_tuning

OLDEST_GPU = (8, 0)
TILE_QUERIES = 64
MIN_TILE_QUERIES = 16
MAX_TILE_ELEMENTS = 20_000  # Of keys and values, so that their stages fit in shared memory.
GRAPH_ROWS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, STEADY_ROWS)

# The interpreter runs programs one by one, so padding and splits are kept just large enough to be tested.
INTERPRETED_GRAPH_ROWS = (1, 4, 16)
INTERPRETED_PROGRAMS = 8


def find_device(gpu: int | None, gpus: int) -> torch.device:
    if triton.knobs.runtime.interpret:
        return torch.device("cpu")
    if gpu is None:
        return torch.device("meta")
    if not torch.cuda.is_available():
        if torch.version.cuda is None:
            raise BackendError(
                "the triton backend needs an NVIDIA GPU, and this PyTorch is built without CUDA: "
                "install a CUDA build of it, or pass --backend cpu"
            )
        raise BackendError(
            "the triton backend needs an NVIDIA GPU, and PyTorch sees none: "
            "check nvidia-smi and CUDA_VISIBLE_DEVICES, or pass --backend cpu"
        )
    if gpus > (count := torch.cuda.device_count()):
        raise BackendError(
            f"{gpus} GPUs are needed on this machine, and PyTorch sees {count}: "
            "lower --tensor-parallel, or check CUDA_VISIBLE_DEVICES"
        )
    torch.cuda.set_device(gpu)
    if torch.cuda.get_device_capability() < OLDEST_GPU:
        raise BackendError(
            f"the triton backend needs compute capability 8.0, which {torch.cuda.get_device_name()} "
            "lacks: pass --backend cpu"
        )
    return torch.device("cuda", gpu)


class TritonBackend(Backend):
    name = "triton"
    is_asynchronous = True
    max_default_blocks = 2**20
    default_prompt_budget = 2048
    default_draft_bits = None
    chunk_weights = 2**26
    working_bytes = 3 * 2**30

    def __init__(self, device: torch.device, deterministic: bool) -> None:
        self.device = device
        self.deterministic = deterministic
        self.downloads = Downloads(device)
        self.is_interpreted = self.uses_host_memory = device.type == "cpu"
        self.graph_rows: Sequence[int] = INTERPRETED_GRAPH_ROWS if self.is_interpreted else GRAPH_ROWS
        if self.is_interpreted:
            self.max_default_blocks, self.working_bytes = Backend.max_default_blocks, Backend.working_bytes

    @property
    def dtype(self) -> torch.dtype:
        if self.precision.prefers_fp16:
            return torch.float16
        # The interpreter's bf16 products are wrong.
        return torch.float32 if self.is_interpreted else torch.bfloat16

    @property
    def description(self) -> str:
        absent = "interpreted" if self.is_interpreted else "a planned GPU"
        device = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else absent
        mode = "deterministic" if self.deterministic else "not deterministic"
        dtype = str(self.dtype).removeprefix("torch.")
        formats = f"{dtype}, {self.precision.name} weights, {self.precision.kv_cache_name}"
        return f"triton ({device}, {formats}, {mode})"

    @property
    def weight_bytes(self) -> float:
        narrow = self.precision.weight_bytes
        return narrow if narrow < 2 else self.dtype.itemsize

    @property
    def cache_value_bytes(self) -> int:
        return self.dtype.itemsize

    def working_bytes_for(self, layout: CacheLayout) -> int:
        """Attention keeps a partial result for each split. With MLA's large value_dim, these add up.

        The graphs have one set of them, and an eager step may need as many.
        """
        partials = GRAPH_ROWS[-1] * MAX_SPLITS * layout.heads * layout.group * layout.value_width * 4
        return 0 if self.is_interpreted else partials * 2

    def free_memory(self) -> int:
        if self.device.type != "cuda":
            return super().free_memory()
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(self.device)[0]

    def stack(self, count: int, weight_at: Callable[[int], Weight]) -> Matrix:
        with _while_loading():
            bits = self.precision.bits
            parts = (Matrix.of(weight_at(i), bits, self.dtype, self.device) for i in range(count))
            first = next(parts)
            return Matrix.joined(first, parts, count * first.outputs, count)

    def matrix_in_chunks(self, outputs: int, chunks: Iterable[Weight]) -> Matrix:
        with _while_loading():
            parts = (Matrix.of(chunk, self.precision.bits, self.dtype, self.device) for chunk in chunks)
            return Matrix.joined(next(parts), parts, outputs, count=1)

    def constant(self, values: Tensor) -> Tensor:
        with _while_loading():
            return values.to(self.device, torch.float32, copy=True).contiguous()

    def cache(self, layout: CacheLayout, blocks: int, block_size: int) -> TritonKvCache:
        with _while_loading():
            bits = self.precision.kv_cache_bits
            kv_cache = TritonKvCache(layout, blocks, block_size, self.dtype, self.device, bits)
            kv_cache.copy_slots([0], [0])  # Warm-up: compiles the kernel now.
        return kv_cache

    def state_cache(self, layout: StateLayout, states: int, entries: int) -> TritonStates:
        with _while_loading():
            cache = TritonStates(layout, states, entries, self.device)
            cache.update([NONE, 0, NONE])  # Warm-up.
        return cache

    def compile(
        self,
        forward: Callable[[Ops[Tensor]], Tensor],
        cache: TritonKvCache,
        window_cache: TritonKvCache | None = None,
        states: TritonStates | None = None,
    ) -> Callable[[Step], Tensor]:
        with _while_loading():
            logprobs_on_device(torch.zeros(1, 1, device=self.device), self.indices([0]), 1)  # Warm-up.
            caches = [cache, window_cache] if window_cache else [cache]
            tilings = [self._tiling(each.layout, each.block_size) for each in caches]
            return Runner(forward, caches, states, self.graph_rows, tilings)

    def sample(self, logits: Tensor, draws: Sequence[Draw], ranks: int) -> Ranking:
        token_ids, confidences = self.start_sampling(logits, draws, ranks).result()
        return Ranking(token_ids.tolist(), confidences.tolist())

    def start_sampling(self, logits: Tensor, draws: Sequence[Draw], top_n: int) -> PendingRanking:
        download = self.downloads.start(ranking := sampling.top_n_on_device(logits, draws, top_n))
        return PendingRanking(ranking[0, :, 0], lambda: (download()[0], download()[1].view(np.float32)))

    def top_logits(self, logits: Tensor, top_n: int) -> Later[tuple[NDArray[np.int64], NDArray[np.float32]]]:
        values, tokens = map(self.downloads.start, logits.topk(top_n))
        return lambda: (tokens(), values())

    def logprobs(self, logits: Tensor, tops: Mapping[int, int], token_ids: Tensor) -> RowLogprobs:
        rows, places = self.indices(list(tops)), {row: place for place, row in enumerate(tops)}
        found = logprobs_on_device(logits[rows], token_ids[rows], max(1, *tops.values()))
        tokens, values = map(self.downloads.start, found)

        def of_row(row: int) -> tuple[float, list[tuple[int, float]]]:
            ids, logprobs = (each()[places[row], : 1 + tops[row]].tolist() for each in (tokens, values))
            return logprobs[0], [
                pair for pair in zip(ids[1:], logprobs[1:], strict=True) if pair[0] != NO_TOKEN
            ]

        return of_row

    def indices(self, values: Sequence[int] | NDArray[np.integer]) -> Tensor:
        return upload(np.array(values, np.int64), self.device)

    def mark(self) -> Callable[[], bool]:
        if self.device.type != "cuda":
            return super().mark()
        is_done: Callable[[], bool] = torch.cuda.default_stream(self.device).record_event().query
        return is_done

    def wait(self) -> None:
        self.downloads.wait()

    def _tiling(self, layout: CacheLayout, block_size: int) -> Tiling:
        programs, tuning = INTERPRETED_PROGRAMS, current_tuning()
        if self.device.type == "cuda":
            multiprocessors = torch.cuda.get_device_properties(self.device).multi_processor_count
            programs = tuning.programs_per_multiprocessor * multiprocessors
        queries, keys, stages = TILE_QUERIES, tuning.attention_keys, tuning.attention_stages
        if has_wide_heads(layout):
            fitting = tuning.wide_attention_sums // triton.next_power_of_2(layout.value_width)
            queries, keys, stages = min(queries, max(MIN_TILE_QUERIES, fitting)), 32, 3
        elif self.deterministic:
            keys, stages = 32, 5  # Its gathers take registers too.
        if layout.head_width > MAX_TILE_ELEMENTS // keys:
            keys //= 2
        programs = max(1, programs // layout.heads)
        return Tiling(
            layout.group, queries, keys, stages, programs, block_size, self.deterministic, layout.window
        )


@contextmanager
def _while_loading() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise BackendError(
            "the GPU ran out of memory while loading: lower --kv-blocks, choose a smaller model, "
            "or stop whatever else uses the GPU"
        ) from error
    except triton.runtime.OutOfResources as error:
        raise BackendError(
            f"a kernel needs more {error.name} than this GPU has, for heads of this size: pass --backend cpu"
        ) from error
    except RuntimeError as error:
        if "C compiler" not in str(error):
            raise
        raise BackendError("Triton needs a C compiler at run time: install gcc, or set CC") from error
