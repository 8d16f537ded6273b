"""JSON answers with and without their schema as a constraint, taking turns on one server."""

import json
import secrets
import time

from cpu import contenders, report
from draftline.v1 import inference_pb2 as pb
from draftline_server.cli.workloads import Run, decode_rate

OUTPUT_TOKENS = 96
STRING, INTEGER = {"type": "string"}, {"type": "integer"}


def record(**properties: object) -> dict[str, object]:
    required = list(properties)
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


TASKS = {
    "Describe the city of Lisbon.": record(name=STRING, country=STRING, population=INTEGER, known_for=STRING),
    "Ana Ruiz, 34, is a nurse in Leeds. Her address is ana@example.org.": record(
        first_name=STRING, last_name=STRING, age=INTEGER, occupation=STRING, city=STRING, email=STRING
    ),
    "Review: the kettle boils fast, but its lid broke within a week.": record(
        sentiment={"enum": ["positive", "mixed", "negative"]}, product=STRING, summary=STRING
    ),
    "Give three planets.": record(planets={"type": "array", "items": record(name=STRING, moons=INTEGER)}),
    "Order 881: two lamps at 40 euros, to be sent to Graz.": record(
        order_id=INTEGER, item=record(name=STRING, quantity=INTEGER, unit_price=INTEGER), destination=STRING
    ),
    "Suggest a recipe for a quick lunch.": record(
        title=STRING, minutes=INTEGER, ingredients={"type": "array", "items": STRING}
    ),
    "The login page has returned error 500 for all users since noon.": record(
        title=STRING, severity={"enum": ["low", "medium", "high"]}, component=STRING, next_step=STRING
    ),
    "Describe the novel Frankenstein.": record(title=STRING, author=STRING, year=INTEGER, plot=STRING),
}


def run() -> None:
    rows = []
    for mode in ("auto", "off"):
        with contenders.draftline("--weights", "int8", "--speculation", mode) as server:
            _answer(server, "Say hello.", record(greeting=STRING), is_constrained=True)  # A warm-up.
            runs: dict[bool, list[Run]] = {False: [], True: []}
            for index, task in enumerate(TASKS.items()):
                for is_constrained in (False, True)[:: 1 if index % 2 else -1]:
                    runs[is_constrained].append(_answer(server, *task, is_constrained))
        free, constrained = map(decode_rate, runs.values())
        rows.append([f"`{mode}`", *map(report.figure_text, (free, constrained)), f"{constrained / free:.2f}"])
    header = ["`--speculation`", "Unconstrained, tokens/s", "Constrained, tokens/s", "Ratio"]
    report.publish("structured", report.table(header, rows))


def _answer(server: contenders.Server, task: str, schema: object, is_constrained: bool) -> Run:
    question = f"{task}\nAnswer only with JSON that fits this schema: {json.dumps(schema)}"
    context = pb.InferenceSessionContext(
        messages=[pb.PromptMessage(role="user", content=question)],
        max_output_tokens=OUTPUT_TOKENS,
        cache_salt=secrets.token_hex(8),
        sampling=pb.SamplingParams(temperature=0, json_schema=json.dumps(schema) if is_constrained else None),
    )
    return Run(
        [time.perf_counter() for _ in server.stub.StreamInference(pb.StreamInferenceRequest(context=context))]
    )
