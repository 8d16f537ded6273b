"""Llama, with grouped-query attention."""

import torch
from transformers import PreTrainedConfig

from draftline_engine.models.rotary import Rotary
from draftline_engine.models.shape import Shape, Unsupported, Weights
from draftline_kernels import Backend, CacheLayout, Ops, Rows

EMBEDDING = "model.embed_tokens.weight"


class LlamaShape(Shape):
    def __init__(self, config: PreTrainedConfig) -> None:
        if config.hidden_act != "silu":
            raise Unsupported(f"the activation {config.hidden_act!r}")
        group, ungrouped = divmod(config.num_attention_heads, config.num_key_value_heads)
        if ungrouped:
            raise Unsupported("a num_key_value_heads that does not divide num_attention_heads")
        self.config = config
        self.rotary = Rotary(config, config.head_dim)
        self.context_length = config.max_position_embeddings
        self.embedding_rows = config.vocab_size
        self.cache_layout = CacheLayout(
            config.num_hidden_layers, config.num_key_value_heads, config.head_dim, config.head_dim, group
        )

    def tensors(self) -> dict[str, tuple[int, ...]]:
        config, hidden, inner = self.config, self.config.hidden_size, self.config.intermediate_size
        queries, keys = (
            config.num_attention_heads * config.head_dim,
            config.num_key_value_heads * config.head_dim,
        )
        projections = {
            "self_attn.q_proj": (queries, hidden),
            "self_attn.k_proj": (keys, hidden),
            "self_attn.v_proj": (keys, hidden),
            "self_attn.o_proj": (hidden, queries),
            "mlp.gate_proj": (inner, hidden),
            "mlp.up_proj": (inner, hidden),
            "mlp.down_proj": (hidden, inner),
        }
        layer: dict[str, tuple[int, ...]] = {
            "input_layernorm.weight": (hidden,),
            "post_attention_layernorm.weight": (hidden,),
        }
        for name, size in projections.items():
            layer[f"{name}.weight"] = size
            if config.mlp_bias if name.startswith("mlp") else config.attention_bias:
                layer[f"{name}.bias"] = size[:1]

        tensors = {EMBEDDING: (config.vocab_size, hidden), "model.norm.weight": (hidden,)}
        if not config.tie_word_embeddings:
            tensors["lm_head.weight"] = tensors[EMBEDDING]
        for index in range(config.num_hidden_layers):
            tensors |= {f"model.layers.{index}.{name}": size for name, size in layer.items()}
        return tensors

    def build(self, weights: Weights, backend: Backend) -> "Llama":
        return Llama(self, weights, backend)


class Projection:
    """Linear layers with the same input, as one matrix."""

    def __init__(self, weights: Weights, backend: Backend, names: list[str], has_bias: bool) -> None:
        self.weight = backend.matrix(torch.cat([weights(f"{name}.weight") for name in names]))
        self.bias = (
            backend.constant(torch.cat([weights(f"{name}.bias") for name in names])) if has_bias else None
        )

    def __call__(self, ops: Ops[Rows], x: Rows) -> Rows:
        return ops.linear(x, self.weight, self.bias)


class Layer:
    def __init__(self, config: PreTrainedConfig, weights: Weights, backend: Backend, prefix: str) -> None:
        def projection(part: str, names: list[str], has_bias: bool) -> Projection:
            return Projection(weights, backend, [f"{prefix}.{part}.{name}_proj" for name in names], has_bias)

        self.attention_norm = backend.constant(weights(f"{prefix}.input_layernorm.weight"))
        self.qkv = projection("self_attn", ["q", "k", "v"], config.attention_bias)
        self.output = projection("self_attn", ["o"], config.attention_bias)
        self.mlp_norm = backend.constant(weights(f"{prefix}.post_attention_layernorm.weight"))
        self.gate_up = projection("mlp", ["gate", "up"], config.mlp_bias)
        self.down = projection("mlp", ["down"], config.mlp_bias)


class Llama:
    def __init__(self, shape: LlamaShape, weights: Weights, backend: Backend) -> None:
        config = shape.config
        self.cache_layout = shape.cache_layout
        self.context_length = shape.context_length
        self.epsilon = config.rms_norm_eps
        self.scale = config.head_dim**-0.5
        self.rotary = backend.constant(shape.rotary.table(shape.context_length))
        self.embedding = backend.for_tables.matrix(weights(EMBEDDING))
        self.layers = [
            Layer(config, weights, backend, f"model.layers.{index}")
            for index in range(config.num_hidden_layers)
        ]
        self.norm = backend.constant(weights("model.norm.weight"))
        self.head = (
            self.embedding
            if config.tie_word_embeddings
            else backend.for_tables.matrix(weights("lm_head.weight"))
        )

    def forward(self, ops: Ops[Rows]) -> Rows:
        residual = ops.embed(self.embedding)
        x = ops.rms_norm(residual, self.layers[0].attention_norm, self.epsilon)
        next_norms = [layer.attention_norm for layer in self.layers[1:]] + [self.norm]
        for index, (layer, next_norm) in enumerate(zip(self.layers, next_norms, strict=True)):
            x = ops.rotate_and_store(layer.qkv(ops, x), index, self.rotary)
            x = ops.attend(x, index, self.scale)
            if layer is self.layers[-1]:
                # The other rows have left their last keys and values, and are needed no further.
                x, residual = ops.outputs(x), ops.outputs(residual)
            x = ops.add_rms_norm(layer.output(ops, x), residual, layer.mlp_norm, self.epsilon)
            x = layer.down(ops, ops.gated_silu(layer.gate_up(ops, x)))
            x = ops.add_rms_norm(x, residual, next_norm, self.epsilon)
        return ops.logits(x, self.head)
