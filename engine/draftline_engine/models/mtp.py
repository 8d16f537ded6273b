"""A multi-token prediction (MTP) layer: predicts token i + 2 from token i + 1 and hidden state i."""

from dataclasses import dataclass

from torch import Tensor

from draftline_engine.models.decoder import Layer, run_layers
from draftline_engine.models.model import FINAL, Tables, Taps
from draftline_kernels import Matrix, Ops, Rows


@dataclass(frozen=True)
class PredictionLayer:
    """It needs two taps: 0 fills in each row's input hidden state, and `FINAL` takes the output rows' own."""

    tables: Tables  # The target's.
    hidden_size: int
    epsilon: float
    token_norm: Tensor
    state_norm: Tensor
    merge: Matrix
    layer: Layer
    final_norm: Tensor

    def __call__(self, ops: Ops[Rows], taps: Taps) -> Rows:
        states = ops.blank(self.hidden_size)
        ops.apply(states, taps[0])
        tokens = ops.rms_norm(ops.embed(self.tables.embedding), self.token_norm, self.epsilon)
        x = ops.join(tokens, ops.rms_norm(states, self.state_norm, self.epsilon))
        # A residual is held in fp32, as logits are.
        x = run_layers(ops, ops.logits(x, self.merge), [self.layer], self.final_norm, self.epsilon, taps={})
        ops.apply(x, taps[FINAL])
        return ops.logits(x, self.tables.head)
