"""A crowd of clients, well behaved and not, each of which checks every token against the plain answer."""

import copy
import json
import math
import random
import subprocess
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import NamedTuple

import grpc
import psutil
from google.protobuf.json_format import MessageToDict

from draftline.v1 import inference_pb2 as pb
from draftline_server.cli.prompt_set import BUILT_IN, PromptSet
from draftline_server.worker.process import IDLE_SECONDS
from support import http
from support.schemas import WEATHER
from support.servers import DRAFTLINE, answer, context, ids, text

SAMPLINGS = [
    {"temperature": 0, "ignore_eos": True},
    {"temperature": 0, "repetition_penalty": 1.2, "stop": [".", "\n"]},
    {"temperature": 0.8, "top_p": 0.9, "logprobs": 3, "ignore_eos": True},
    {"temperature": 1.1, "top_k": 40, "frequency_penalty": 0.5},
    {"temperature": 0.7, "json_schema": json.dumps(WEATHER)},
    {"temperature": 1, "regex": "[A-Za-z ]{5,40}[.]"},
]
INVALID = [
    context(),
    context(prompt_tokens=[-1]),
    context(prompt="a", temperature=math.nan),
    context(prompt="a", json_schema='{"type": "text"}'),
    context(prompt="a", stop=["x"] * 10_000),
    context(prompt="word " * 20_000),
]
SALTS = 8  # So that some prompts are cached, and others push them out.
QUIET_CLIENTS = 3  # Under `auto` only a small batch gets trees.
LOST_PATIENCE = (grpc.StatusCode.CANCELLED, grpc.StatusCode.DEADLINE_EXCEEDED)


class Case(NamedTuple):
    context: pb.InferenceSessionContext
    plain: list


def write_cases(server, count):
    """Some have a long system prompt in common."""
    prompts, cases = PromptSet(BUILT_IN), []
    questions = [question for question in prompts.mixed() if len(question) < 300]
    for index in range(count):
        turns = [("system", prompts.background()[:600])] * (index % 7 == 0)
        turns.append(("user", questions[index % len(questions)]))
        messages = [pb.PromptMessage(role=role, content=content) for role, content in turns]
        sampling = SAMPLINGS[index % len(SAMPLINGS)]
        given = context(8 + index * 7 % 72, messages=messages, seed=index, **sampling)
        cases.append(Case(given, server.plain(given)))
    return cases


def as_chat(given):
    """The same request, as a body for HTTP."""
    body = {field.name: value for field, value in given.sampling.ListFields()} | {
        "stop": [*given.sampling.stop]
    }
    if top := body.pop("logprobs", None):
        body |= {"logprobs": True, "top_logprobs": top}
    if schema := body.pop("json_schema", None):
        body["response_format"] = {"type": "json_schema", "json_schema": {"schema": json.loads(schema)}}
    messages = [MessageToDict(message) for message in given.messages]
    return body | {
        "messages": messages,
        "max_tokens": given.max_output_tokens,
        "cache_salt": given.cache_salt,
    }


def fill_the_drafters_pool(server):
    """It has no metric, and fills far later than the target's. A proposal uses no other."""
    for index in range(server.stub.GetModelInfo(pb.GetModelInfoRequest()).limits.cache_tokens // 256):
        given = context(salt=f"filling {index}", prompt_tokens=[5] * 256)
        server.stub.ProposeDraftCandidates(pb.ProposeDraftCandidatesRequest(context=given, lookahead_k=1))


class Soak:
    """Half of the clients speak HTTP. All call for two thirds of each cycle, and then only a few do."""

    def __init__(self, server, cases, clients, cycle_seconds):
        self.tally = Counter()
        self.readings = []  # The metrics, and the resident bytes of the server and the engine.
        self._server, self._cases, self._clients = server, cases, clients
        self._cycle_seconds = cycle_seconds
        self._is_over, self._lock = threading.Event(), threading.Lock()
        self._is_crowded = True
        self._start = time.monotonic()

    def run(self, seconds):
        """Returns a last reading, of the idle server. It can be run again."""
        start = time.monotonic()
        self._is_over.clear()
        with ThreadPoolExecutor(self._clients) as pool:
            clients = [pool.submit(self._client, index, seconds) for index in range(self._clients)]
            try:
                while (elapsed := time.monotonic() - start) < seconds and not self._is_over.wait(0.25):
                    self._is_crowded = elapsed / self._cycle_seconds % 1 < 2 / 3
                    self._read()
            finally:
                self._is_over.set()
            for client in clients:
                client.result()
        self._server.wait_until_idle()
        time.sleep(2 * IDLE_SECONDS)  # Until then, the engine holds whatever its last steps needed.
        self._read()
        return self.readings[-1]

    def _read(self):
        processes = psutil.Process(self._server.process.pid), self._server.engine_process
        # Without the libraries' pages, which the system may drop at any time, and so hide a leak.
        resident = sum(memory.rss - memory.shared for memory in map(psutil.Process.memory_info, processes))
        seconds = time.monotonic() - self._start
        self.readings.append(self._server.metrics() | {"resident": resident, "seconds": seconds})

    def _client(self, index, seed):
        chance, cases = random.Random(f"{index} {seed}"), self._cases
        weights = {
            self._stream: 50,
            self._resume: 8,
            self._verify: 8,
            self._cancel: 10,
            self._run_out_of_time: 8,
            self._send_nonsense: 10,
            self._stop_reading: 0.5,
            self._get_killed: 0.5,
            self._come_in_a_flock: 0.15,
        }
        if index % 2:
            cases = [case for case in cases if not case.context.sampling.regex]  # HTTP has no such field.
            weights = {
                self._chat_over_http: 60,
                self._leave_over_http: 20,
                self._send_nonsense_over_http: 10,
                self._stall_over_http: 1,
            }
        # The first clients start with one behaviour each, so that a short soak has them all.
        behaviour = list(weights)[index // 2 if index // 2 < len(weights) else 0]
        try:
            while not self._is_over.is_set():
                if index >= QUIET_CLIENTS and not self._is_crowded:
                    self._is_over.wait(0.25)
                    continue
                given = copy.copy((case := chance.choice(cases)).context)
                given.cache_salt = str(chance.randrange(SALTS))
                behaviour(given, case.plain, chance)
                with self._lock:
                    self.tally[behaviour.__name__.strip("_").replace("_", " ")] += 1
                behaviour = chance.choices(list(weights), list(weights.values()))[0]
        finally:
            self._is_over.set()

    def _stream(self, given, plain, _):
        assert answer(self._server.stream(given)) == answer(plain)

    def _come_in_a_flock(self, given, plain, _):
        """Their prompt is computed once, so they all start together."""
        for stream in [self._server.start(given) for _ in range(self._clients // 2)]:
            assert answer(stream) == answer(plain)

    def _resume(self, given, plain, chance):
        cut = chance.randrange(len(plain))
        given.generated_tokens.extend(ids(plain[:cut]))
        assert answer(self._server.stream(given)) == answer(plain[cut:])

    def _verify(self, given, plain, chance):
        stub = self._server.stub
        tree = stub.ProposeDraftCandidates(pb.ProposeDraftCandidatesRequest(context=given, lookahead_k=3))
        result = stub.VerifyCandidates(pb.VerifyCandidatesRequest(context=given, candidates=tree))
        tokens = [*result.accepted_tokens, *[result.corrected_token] * result.HasField("corrected_token")]
        assert (tokens, result.text) == (ids(plain[: len(tokens)]), text(plain[: len(tokens)]))
        assert tokens

    def _cancel(self, given, plain, chance):
        stream, count = self._server.start(given), chance.randrange(len(plain))
        chunks = [next(stream) for _ in range(count)]
        time.sleep(0 if count else chance.random())  # In the queue, or in its prompt.
        stream.cancel()
        assert answer(chunks) == answer(plain[:count])

    def _run_out_of_time(self, given, plain, chance):
        chunks = []
        try:
            chunks += self._server.start(given, timeout=10 ** chance.uniform(-3, 1))
        except grpc.RpcError as error:
            if error.code() not in LOST_PATIENCE:
                raise
        assert answer(chunks) == answer(plain[: len(chunks)])

    def _send_nonsense(self, _given, _plain, chance):
        assert self._server.start(chance.choice(INVALID)).code() == grpc.StatusCode.INVALID_ARGUMENT

    def _stop_reading(self, given, plain, chance):
        """It asks for enough to fill its window."""
        long = context(60, given.cache_salt, prompt="Once", logprobs=20, ignore_eos=True)
        with self._server.stalling(long) as stream:
            next(stream)
            self._stream(given, plain, chance)
            self._is_over.wait(chance.uniform(0, self._cycle_seconds))

    def _get_killed(self, _given, _plain, _chance):
        command = [DRAFTLINE, "generate", "--raw", "Once upon a time", "--address", self._server.address]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as client:
            try:
                assert client.stdout.read(1)
            finally:
                client.kill()

    def _chat_over_http(self, given, plain, chance):
        is_streamed = chance.random() < 0.7
        reply = http.call(self._server, http.CHAT, as_chat(given) | {"stream": is_streamed})
        if is_streamed:
            *chunks, done = reply.events
            assert ("".join(c["choices"][0]["delta"].get("content", "") for c in chunks), done) == (
                text(plain),
                "[DONE]",
            )
        else:
            assert reply.json["choices"][0]["message"]["content"] == text(plain)

    def _leave_over_http(self, given, _plain, chance):
        with closing(http.start(self._server, http.CHAT, as_chat(given) | {"stream": chance.random() < 0.5})):
            self._is_over.wait(10 ** chance.uniform(-3, 0.7))

    def _send_nonsense_over_http(self, given, _plain, chance):
        changes = chance.choice([{"temperature": -1}, {"messages": 5}, {"stop": ["x"] * 10_000}, {"n": 0}])
        assert http.call(self._server, http.CHAT, as_chat(given) | changes).status == 400

    def _stall_over_http(self, _given, _plain, chance):
        """It neither reads its stream nor finishes an upload."""
        long = http.post_bytes(http.ENDLESS | {"max_tokens": 60, "stream": True})
        with http.connect(self._server, long, receive_buffer=1024), http.connect(self._server, long[:-9]):
            self._is_over.wait(chance.uniform(0, self._cycle_seconds))
