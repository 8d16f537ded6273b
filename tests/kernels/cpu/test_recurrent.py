import pytest
import torch

from draftline_kernels import create_backend
from support.backends import INSTRUCTION_SETS
from support.operations import RAGGED, assert_a_token_has_one_result, recurrent_model, run_ragged

pytestmark = pytest.mark.parametrize("isa", INSTRUCTION_SETS)
# Key heads, value heads, and their sizes. The first is Qwen3.5's, and the others end inside a vector.
HEADS = [(1, 2, 128, 128), (2, 6, 7, 5), (2, 2, 20, 170)]


@pytest.mark.parametrize("heads", HEADS)
def test_it_matches_the_reference(isa, heads):
    ours, expected = (
        run_ragged(recurrent_model(backend, *heads), RAGGED)
        for backend in (create_backend("cpu", 2, isa), create_backend("reference"))
    )
    torch.testing.assert_close(ours, expected, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("heads", HEADS)
def test_a_token_has_the_same_bits_however_it_is_run(isa, heads):
    assert_a_token_has_one_result(recurrent_model(create_backend("cpu", 2, isa), *heads), 33, 64)
