import os

import pytest
import torch
from hypothesis import HealthCheck, settings

# Triton reads this when it is imported, which transformers may do.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

from support import checkpoints

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return checkpoints.write_llama(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_drafter(tmp_path_factory):
    """The tiny model with noise in its weights, so that it is often right and often wrong."""
    return checkpoints.write_llama(tmp_path_factory.mktemp("tiny-drafter"), noise=0.15)
