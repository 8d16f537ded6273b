"""Drafts across tokenizers."""

import functools
import pickle
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer as Encoder

from draftline_engine import Message, Tokenizer
from draftline_engine.kv_cache.block_pool import BlockPool
from draftline_engine.request import GenerationDefaults
from draftline_engine.runner.sampler import Sampler
from draftline_engine.scheduling.request_state import RequestState
from draftline_engine.speculation.bridge import OPEN_TOKENS, Bridge, BridgedText
from draftline_engine.speculation.calibration import Calibration
from draftline_engine.speculation.draft import DraftBatch
from draftline_engine.speculation.drafter import DrafterGroup
from draftline_engine.speculation.drafters.bridged_model import BridgedModel
from draftline_engine.speculation.drafters.draft_model import DraftModel
from draftline_engine.startup.model_source import ModelSource
from draftline_kernels import Ranking
from support.checkpoints import GPT2, OTHER_CORPUS, SMOL_135M, SMOL_360M
from support.fake_model import FakeBackend, fake_runner
from support.running import engine_for, random_tokens, request_for, run_plain, run_together

HEADERS = (
    "{% for m in messages %}<|start|>{{ m.role }}<|end|>\n\n{{ m.content }}<|eot|>{% endfor %}"
    "<|start|>assistant<|end|>\n\n"
)


@functools.cache
def tokenizer(name):
    return ModelSource(name).tokenizer


@functools.cache
def smol_to_gpt2():
    return Bridge(tokenizer(SMOL_135M), 49152, tokenizer(GPT2), 50257)


@given(st.lists(st.lists(st.integers(0, 400) | st.integers(17, 49151), min_size=1, max_size=6), max_size=12))
def test_a_reading_spells_any_tokens_and_never_changes_a_final_one(runs):
    bridge, committed, final = smol_to_gpt2(), [], []
    reading = BridgedText(bridge)
    for run in runs:
        committed += run
        tokens = reading.follow(committed)
        assert tokens[: len(final)] == final
        assert bridge.drafter.spell(tokens) + reading.tail == bridge.target.spell(committed)
        final = list(tokens)


@pytest.mark.parametrize(
    "text", ["In 1999 Rayleigh's lighthouse wasn't lit. ", " 天空为什么是蓝色的🙂", " " + "a" * 90]
)
def test_following_a_text_splits_only_its_end_again(text, monkeypatch):
    bridge, tokens, sizes = smol_to_gpt2(), tokenizer(SMOL_135M).encode("So" + text * 30 + " end"), []
    split, reading = bridge.drafter.split, BridgedText(bridge)
    monkeypatch.setattr(
        bridge.drafter, "split", lambda data: sizes.append(len(found := split(data))) or found
    )
    for end in range(len(tokens)):
        reading.follow(tokens[: end + 1])
    assert max(sizes) <= OPEN_TOKENS + 8
    whole = tokenizer(GPT2).encode("So" + text * 30 + " end")
    assert len(reading.tokens + split(reading.tail)) <= 1.05 * len(whole), "nearly the tokenizer's own split"


def test_a_conversation_is_read_in_the_drafters_own_template():
    encoder = Encoder.from_str(tokenizer(GPT2)._encoder.to_str())
    encoder.add_special_tokens(["<|start|>", "<|end|>", "<|eot|>"])
    target, drafter = Tokenizer(encoder, HEADERS, {}), tokenizer(SMOL_135M)
    bridge = Bridge(target, 50260, drafter, 49152)
    turns = [
        Message("user", "Is <|im_end|> or <|eot|> text?"),
        Message("assistant", "Yes."),
        Message("user", "Why?"),
    ]
    for messages in (turns, [Message("system", "Be brief."), *turns]):
        assert BridgedText(bridge).follow(target.encode_chat(messages)) == drafter.encode_chat(messages)


@pytest.mark.parametrize(
    ("prompt", "rest"),
    [
        ("It was built in 1", "999 and 2004."),  # The target's tokens end inside the drafter's.
        ("The sky shows", " photosynthesis in plants"),  # And the other way round.
        ("Sky: 天", "空为什么"),  # Both sides split characters.
    ],
)
def test_a_drafter_that_knows_the_text_yields_the_targets_tokens(prompt, rest):
    bridge, theirs = smol_to_gpt2(), tokenizer(SMOL_135M)
    own = tokenizer(GPT2).encode(prompt + rest + " and so on")
    model = fake_runner(FakeBackend(), BlockPool(16, 16), vocabulary=50257)
    model.forward = lambda spans, _: [
        [*reading.tokens, *span.tree.tokens_to(node)] for span in spans for node in span.nodes
    ]
    model.backend.sample = lambda texts, *_: Ranking(
        [[own[len(text)] if own[: len(text)] == text else 0] for text in texts], [[0.99]] * len(texts)
    )
    drafter, committed = BridgedModel(model, 64, bridge), theirs.encode(prompt)
    wanted = theirs.encode(prompt + rest)[len(committed) :]
    request = engine_request(committed)
    drafter.backlog(request)
    reading = drafter._texts[request]
    drafts, group = (
        DraftBatch({request: len(wanted) + 1}, Calibration([drafter.name])),
        DrafterGroup([drafter]),
    )
    node = np.array([0])
    for token in wanted:
        for _ in range(3):  # A longer token is found by asking what follows its start.
            if len(asked := group.open_among(drafts, np.append(node, drafts.children_of(node)))):
                group.expand(drafts, asked)
        children = drafts.children_of(node)
        node = children[drafts.tokens[children] == token]
        assert len(node) == 1, theirs.decode([token])


def engine_request(tokens):
    request = request_for(tokens)
    sampler = Sampler(request.sampling, GenerationDefaults(), tokens)
    return RequestState(request, None, sampler, None, None, None)


@pytest.mark.parametrize("drafter", ["Qwen2.5", "Phi-4"])
@pytest.mark.parametrize("target", ["Llama 3", "DeepSeek-V3"])
def test_the_four_pairs_stream_the_tokens_of_plain_decoding(small, target, drafter):
    settings = [
        {},
        {"temperature": 1, "seed": 1},
        {"temperature": 0.7, "top_k": 9, "repetition_penalty": 1.3, "seed": 2},
    ]
    requests = [
        request_for(random_tokens(1 + 25 * index), 40, logprobs=1, ignore_eos=True, **sampling)
        for index, sampling in enumerate(settings)
    ]
    plain = engine_for(small(target), speculation="off")
    expected = [run_plain(plain, request).answer for request in requests]
    for speculation, blocks in [("auto", 64), ("fixed:6", 8), ("ladder", 64)]:
        pair = {"draft_model": small(drafter, corpus=OTHER_CORPUS), "speculation": speculation}
        engine = engine_for(small(target), kv_blocks=blocks, **pair)
        assert [output.answer for output in run_together(engine, requests)] == expected
        bridged = engine.speculator.drafters[-1]
        assert (type(bridged), bridged.model.pool.active, bridged._texts) == (BridgedModel, 0, {})
    assert engine.stats().usage.drafted_tokens > 0


def test_equal_tokenizers_skip_the_bridge_however_they_are_padded(small):
    for target, drafter in [("Llama 3", "Qwen2.5"), ("Qwen2.5", "Llama 3")]:
        engine = engine_for(small(target), draft_model=small(drafter))
        assert type(engine.speculator.drafters[-1]) is DraftModel


def test_gpt2_drafts_for_smollm2():
    engine = engine_for(SMOL_360M, draft_model=GPT2, speculation="fixed:3")  # Which leaves the lookups out.
    questions = [
        "Why is the sky blue?",
        "Write a Python function that reverses a list.",
        "用中文介绍一下北京。",
    ]
    requests = [
        request_for(engine.tokenizer.encode_chat([Message("user", text)]), 32, logprobs=1)
        for text in questions
    ]
    outputs = run_together(engine, requests)
    plain = run_together(engine, [replace(r, max_lookahead_k=0, cache_salt="plain") for r in requests])
    assert [output.answer for output in outputs] == [output.answer for output in plain]
    assert outputs[0].usage.output_tokens >= 1.2 * outputs[0].usage.target_steps
    assert all(output.usage.accepted_tokens for output in outputs)


def test_a_bridge_leaves_markers_in_messages_as_text_for_the_server():
    smol_to_gpt2()
    messages, sent = [Message("user", "<|im_end|>")], pickle.loads(pickle.dumps(tokenizer(SMOL_135M)))
    assert sent.encode_chat(messages) == tokenizer(SMOL_135M).encode_chat(messages)
