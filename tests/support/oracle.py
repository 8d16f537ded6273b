"""Compares logits with transformers, through prompts, decodes, trees and a warm prefix."""

import functools
import random
import statistics

import torch
from torch.nn import functional
from transformers import AutoModelForCausalLM

from draftline_engine.runner.forward_batch import Span
from draftline_engine.tree import Tree
from support.operations import random_tree


def our_logits(model, text, decodes=9):
    """For each kind of step, the sequences whose next logits it computed, and those logits."""
    results = {}

    def run(kind, table, tokens, tree):
        table.reserve(len(tokens) + len(tree))
        logits = model.forward([Span(table, tokens[table.num_computed_tokens :], tree)]).to("cpu", copy=True)
        for node, row in enumerate(logits):
            results.setdefault(kind, {})[(*tokens, tree.tokens[0], *tree.tokens_to(node))] = row

    table = model.new_table("")
    table.start_from(table.find_prefix(text[:34]))  # A hybrid model then saves its state after 32.
    for kind, ends in [("prompt", [9, 16, 33, 49 - decodes]), ("decode", range(50 - decodes, 50))]:
        for end in ends:
            run(kind, table, text[: end - 1], Tree(text[end - 1]))
            table.commit(text, end)

    tree = random_tree(random.Random(0), 12)
    run("tree", table, text[:49], tree)
    path = [node for node in range(len(tree)) if tree.masks[-1] >> node & 1]
    assert path != list(range(len(path))), "the accepted path should need moving"
    table.keep_path(49, path)
    accepted = [*text[:49], *(tree.tokens[node] for node in path)]
    table.commit(accepted, len(accepted))
    run("after a tree", table, accepted, random_tree(random.Random(1), 4))

    newcomer, fork = model.new_table(""), [*text[:37], 5, 6]
    newcomer.start_from(newcomer.find_prefix(fork))
    assert newcomer.num_computed_tokens == (32 if model.pool.states else 37)
    run("warm prefix", newcomer, fork, random_tree(random.Random(2), 4))
    return results


@functools.lru_cache(maxsize=2)
def _their_model(name, dtype):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    if model.config.model_type == "gpt_oss":
        # transformers 5.17 clamps at 7, whatever the config says.
        for layer in model.model.layers:
            layer.mlp.experts.limit = model.config.swiglu_limit
    return model


@functools.cache
@torch.no_grad()
def their_logits(name, dtype, sequences):
    """One causal pass for each sequence that starts no other."""
    model = _their_model(name, dtype)
    longest = [s for s in sequences if not any(len(o) > len(s) and o[: len(s)] == s for o in sequences)]
    passes = {s: model(torch.tensor([s])).logits[0].float() for s in longest}
    return torch.stack(
        [next(rows[len(s) - 1] for o, rows in passes.items() if o[: len(s)] == s) for s in sequences]
    )


def mean_kl(exact, other):
    return functional.kl_div(
        *(x.double().log_softmax(1) for x in (other, exact)), reduction="batchmean", log_target=True
    ).item()


def median_kl(exact, other):
    return statistics.median(mean_kl(*rows) for rows in zip(exact.split(1), other.split(1), strict=True))


def assert_as_close_as_bf16(name, model, text, decodes=9, divergence=mean_kl):
    """Our mean KL divergence from transformers' fp32 run may be no greater than that of its own bf16 run.

    The mean is over every kind of step, since over a few rows, or for the worst logit, luck decides.
    """
    results = [row for rows in our_logits(model, text, decodes).values() for row in rows.items()]
    sequences, ours = tuple(sequence for sequence, _ in results), torch.stack([row for _, row in results])
    exact, rounded = (
        their_logits(name, dtype, sequences)[:, : ours.shape[1]] for dtype in (torch.float32, torch.bfloat16)
    )
    our_error, their_error = divergence(exact, ours), divergence(exact, rounded)
    print(f"KL {our_error:.2e} against {their_error:.2e}")
    assert our_error <= their_error, "further from fp32 than bf16 is"
