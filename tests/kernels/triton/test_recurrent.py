"""The gated delta rule and the sigmoid gate."""

import pytest

from support.gpu import HAS_GPU, assert_near_reference, every_type, triton_backend
from support.operations import RAGGED, assert_a_token_has_one_result, recurrent_model, run_ragged

# Key heads, value heads, and their sizes. The interpreter takes too long over Qwen3.5's.
HEADS = [(1, 2, 7, 20), *([(16, 32, 128, 128)] if HAS_GPU else [])]
STEPS = [RAGGED if HAS_GPU else [(0, 0, 1), (3, 14, 0), (2, 3, 7)], [(5, 0, 1), (0, 2, 0)]]


@every_type
@pytest.mark.parametrize("heads", HEADS)
@pytest.mark.parametrize("step", STEPS, ids=["eager", "graph"])
def test_it_matches_the_reference(fp16, heads, step):
    assert_near_reference(triton_backend(fp16), lambda each: run_ragged(recurrent_model(each, *heads), step))


@pytest.mark.parametrize("heads", HEADS)
def test_a_token_has_the_same_bits_however_it_is_run(heads):
    assert_a_token_has_one_result(recurrent_model(triton_backend(), *heads), 33, 64 if HAS_GPU else 10)
