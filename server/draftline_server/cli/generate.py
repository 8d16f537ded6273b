"""Stream an answer from a running server, with the accepted drafts in colour."""

import os
import sys
import time
from argparse import Namespace

from draftline.v1 import inference_pb2 as pb
from draftline_server.cli.connection import add_connection_flags, connect
from draftline_server.cli.flags import Parser, number, switch, whole_number
from draftline_server.errors import Fatal

GREEN, PLAIN = "\033[32m", "\033[0m"


def add_flags(parser: Parser) -> None:
    parser.add_argument("text", help="the user's message, or - to read it from standard input")
    add_connection_flags(parser)
    parser.flag("--system", str, None, "a system message", "TEXT")
    parser.flag("--raw", switch, False, "continue the text as it is, with no chat template")
    parser.flag("--max-output-tokens", whole_number(1), 256, "the most tokens to generate", "N")
    parser.flag("--temperature", number, None, "0 is greedy (default: the model's)", "T")
    parser.flag("--top-p", number, None, "the nucleus's probability (default: the model's)", "P")
    parser.flag("--seed", whole_number(-(2**63), 2**63 - 1), None, "repeats a sampled answer", "N")
    parser.flag("--max-lookahead-k", whole_number(0), None, "the deepest draft; 0 turns speculation off", "K")


def run(arguments: Namespace) -> None:
    colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    chunks, times = [], []
    with connect(arguments) as stub:
        raw = arguments.raw or not stub.GetModelInfo(pb.GetModelInfoRequest()).has_chat_template
        request = pb.StreamInferenceRequest(context=_context(arguments, raw))
        start = time.perf_counter()
        for chunk in stub.StreamInference(request):
            times.append(time.perf_counter() - start)
            chunks.append(chunk)
            text = f"{GREEN}{chunk.text}{PLAIN}" if colour and chunk.is_speculative_accepted else chunk.text
            print(text, end="", flush=True)
    print(flush=True)
    print(_summary(chunks, times), file=sys.stderr)


def _context(arguments: Namespace, raw: bool) -> pb.InferenceSessionContext:
    context = pb.InferenceSessionContext(
        max_output_tokens=arguments.max_output_tokens,
        max_lookahead_k=arguments.max_lookahead_k,
        sampling=pb.SamplingParams(
            temperature=arguments.temperature, top_p=arguments.top_p, seed=arguments.seed
        ),
    )
    if raw and arguments.system:
        raise Fatal("--system needs a chat template, and this prompt is raw: put it into the text")
    try:
        text = sys.stdin.buffer.read().decode("utf-8-sig") if arguments.text == "-" else arguments.text
        if raw:
            context.prompt = text
            return context
        if arguments.system:
            context.messages.add(role="system", content=arguments.system)
        context.messages.add(role="user", content=text)
    except UnicodeError:
        raise Fatal("the text is not UTF-8: convert it") from None
    return context


def _summary(chunks: list[pb.TokenChunk], times: list[float]) -> str:
    usage = chunks[-1].usage
    parts = [f"{usage.output_tokens} tokens", f"first after {times[0]:.2f} s"]
    if times[-1] > times[0]:
        parts.append(f"then {(len(times) - 1) / (times[-1] - times[0]):.1f} tokens/s")
    parts.append(f"{usage.accepted_tokens / usage.output_tokens:.0%} accepted from drafts")
    if chunks[-1].finish_reason == pb.FINISH_REASON_LENGTH:
        parts.append("cut at the length limit")
    return f"[{', '.join(parts)}]"
