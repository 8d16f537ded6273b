import random

import numpy as np
import torch

from draftline_kernels import Adjustment, Draw


def varied_draws(count, vocabulary):
    """Rows of logits, some with ties, and settings that reach every extreme."""
    generator = random.Random(vocabulary)
    logits = 3 * torch.randn(count, vocabulary, generator=torch.Generator().manual_seed(0))
    logits[::5] = logits[::5].round()

    def adjustment():
        token_ids = generator.sample(range(vocabulary), generator.randint(1, min(30, vocabulary)))
        penalties = [generator.choice([1, 0.5, 1.3]) for _ in token_ids]
        offsets = [generator.choice([0, -100, 5, -1.5]) for _ in token_ids]
        return Adjustment(np.array(token_ids, np.int32), np.float32(penalties), np.float32(offsets))

    def allowed():
        share = generator.choice([0, 0.02, 0.5, 0.99])
        flags = [generator.random() < share for _ in range(vocabulary)]
        flags[generator.randrange(vocabulary)] = True
        return np.packbits(flags, bitorder="little")

    draws = [
        Draw(
            seed=generator.choice([0, -1, 2**63 - 1, -(2**63), generator.getrandbits(63)]),
            position=generator.randrange(200_000),
            temperature=generator.choice([0, 1e-30, 0.3, 0.8, 1, 2.5, 100]),
            top_k=generator.choice([0, 0, 1, 2, 40, 2**31 - 1]),
            top_p=generator.choice([1, 1, 1e-9, 0.45, 0.93]),
            min_p=generator.choice([0, 0, 0.05, 1]),
            adjustment=adjustment() if generator.random() < 0.4 else None,
            allowed=allowed() if generator.random() < 0.3 else None,
        )
        for _ in range(count)
    ]
    return logits, draws
