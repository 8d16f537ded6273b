"""Where a hybrid model's states are saved, and who finds them."""

import shutil
from dataclasses import replace

import pytest

from draftline_engine import Message
from draftline_engine.kv_cache.prefix_index import common_length
from support.running import engine_for, random_tokens, request_for, run_alone, run_plain, run_together

SAMPLING = {"ignore_eos": True, "logprobs": 2}
# As Qwen3.5's does, it opens the reasoning for the model, and leaves that out of earlier turns.
DROPS_REASONING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n\n</think>\n\n{% endif %}"
)


@pytest.fixture(scope="module")
def model(small):
    """Its state is as large as the keys of 1,700 tokens, as Qwen3.5's is."""
    return small("Qwen3.5", linear_key_head_dim=64, linear_value_head_dim=96)


def cached_tokens(engine, request):
    output = run_alone(engine, request)
    assert output.answer == run_plain(engine, request).answer
    return output.usage.cached_prompt_tokens


@pytest.mark.parametrize("extra_words", range(0, 16, 3))
def test_the_second_turn_of_a_long_chat_recomputes_little(model, tmp_path, extra_words):
    shutil.copytree(model, tmp_path, dirs_exist_ok=True)
    (tmp_path / "chat_template.jinja").write_text(DROPS_REASONING)
    engine = engine_for(str(tmp_path), kv_blocks=1024)
    messages = [Message("user", "the fox " * 2000 + "x" * extra_words)]
    first = engine.tokenizer.encode_chat(messages)
    run_alone(engine, request_for(first, 30, **SAMPLING))
    second = engine.tokenizer.encode_chat([*messages, Message("assistant", "a dog"), Message("user", "why?")])
    shared = common_length(first, second)
    assert 4000 <= shared < len(first) - 16
    assert shared - cached_tokens(engine, request_for(second, 4, **SAMPLING)) < 32


def test_a_text_that_goes_on_after_an_output_recomputes_nothing(model):
    engine, prompt = engine_for(model, draft_model=model), random_tokens(40)
    output = run_alone(engine, request_for(prompt, 27, **SAMPLING))
    assert output.usage.accepted_tokens > 0
    assert cached_tokens(engine, request_for([*prompt, *output.ids, 5], **SAMPLING)) == 66


def test_a_long_prompt_leaves_states_along_its_way(model):
    engine = engine_for(model, recurrent_states=16)
    interval = engine.target.pool.states.interval
    prompt = random_tokens(2 * interval + 100)
    run_alone(engine, request_for(prompt, 1))
    assert cached_tokens(engine, request_for([*prompt[: interval + 50], 5], **SAMPLING)) == interval


def test_the_place_where_two_prompts_part_is_saved_for_the_third(model):
    engine = engine_for(model, recurrent_states=16)
    requests = [
        request_for(random_tokens(100) + random_tokens(40, seed), 4, **SAMPLING) for seed in (1, 2, 3)
    ]
    assert [cached_tokens(engine, request) for request in requests] == [0, 0, 96]
    assert cached_tokens(engine, replace(requests[0], cache_salt="another")) == 0


@pytest.mark.parametrize("is_warm", [False, True])
def test_a_crowd_computes_its_system_prompt_once_though_states_are_scarce(model, is_warm):
    engine = engine_for(model, recurrent_states=8, prompt_budget=64)
    first, *requests = (
        request_for(random_tokens(200) + random_tokens(30, seed), 12, **SAMPLING) for seed in range(1, 14)
    )
    if is_warm:
        run_alone(engine, first)
    outputs = run_together(engine, requests)
    assert sorted(output.usage.cached_prompt_tokens for output in outputs) == [0] + [192] * 11
    assert [output.answer for output in outputs] == [
        run_plain(engine, request).answer for request in requests
    ]


def test_each_of_several_forks_is_saved(model):
    system, document = random_tokens(300), random_tokens(200, 1)
    prompts = [system + document + [5, 6], system + document + [7, 8], [*system, 9, 10]]
    outputs = run_together(engine_for(model, recurrent_states=16), [request_for(each, 2) for each in prompts])
    assert sorted(output.usage.cached_prompt_tokens for output in outputs) == [0, 288, 496]


def test_a_state_is_saved_after_a_marker_since_the_template_may_write_the_rest_otherwise(model):
    engine, prompt, marker = engine_for(model, recurrent_states=32), random_tokens(40), 1
    ids = run_alone(engine, request_for(prompt, 60, seed=2, logit_bias={marker: 3}, **SAMPLING)).ids
    kept = max(place + 1 for place, token in enumerate(ids[:-4]) if token == marker)
    assert cached_tokens(engine, request_for([*prompt, *ids[:kept], 5, 6], **SAMPLING)) == 40 + kept


def test_short_requests_do_not_push_out_a_long_chats_state(model):
    engine, long = engine_for(model, recurrent_states=16), random_tokens(1000)
    run_alone(engine, request_for(long, 2))
    for seed in range(1, 41):
        run_alone(engine, request_for(random_tokens(39, seed), 2))
    assert cached_tokens(engine, request_for([*long, 5], **SAMPLING)) >= 992


def test_states_limit_how_many_run_and_are_counted(model):
    engine = engine_for(model, recurrent_states=4)
    for index in range(5):
        engine.add(index, request_for(random_tokens(5, index), 9, ignore_eos=True))
    engine.step()
    stats = engine.stats()
    assert (stats.running, stats.waiting, stats.states, stats.cache_usage) == (3, 2, (1, 0, 3, 3), 1)
    for index in range(5):
        engine.cancel(index)
    assert engine.stats().states == (1, 3, 0, 3)


def test_a_prefill_may_be_cut_anywhere(small):
    request = request_for(random_tokens(40), 6, **SAMPLING)
    engines = (engine_for(small("Qwen3.5"), prompt_budget=budget) for budget in (40, 1, 2, 3, 7, 16, 39))
    whole, *others = (run_plain(engine, request).answer for engine in engines)
    assert others == [whole] * 6


def test_scores_share_their_context(small):
    engine, prompt = engine_for(small("Qwen3.5")), random_tokens(50)
    scores = [engine.score(prompt, [5, 6, 7]) for _ in range(2)]
    assert (scores[0], engine.stats().usage.cached_prompt_tokens) == (scores[1], 48)


def test_the_draft_table_gives_its_states_back(small):
    engine = engine_for(small("Qwen3.5"), speculation="auto", recurrent_states=4)
    request = request_for(random_tokens(30), **SAMPLING)
    expected = run_plain(engine, request).answer
    for _ in range(60):
        engine.idle_step()
    assert engine.has_idle_work
    assert (engine.target.pool.states.active > 0, engine.stats().states.active) == (True, 0)
    assert run_alone(engine, request).answer == expected
    assert engine.target.pool.states.active == 0
