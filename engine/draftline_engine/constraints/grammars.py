"""A request's constraint and tools, written as grammars in llguidance's dialect of Lark."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from draftline_engine.constraints.narrowing import narrowed
from draftline_engine.errors import InvalidRequest
from draftline_engine.limits import MAX_TOOLS
from draftline_engine.request import Request, SamplingParams, Tool, ToolChoice
from draftline_engine.text.json_text import read_json, read_object, write_json
from draftline_engine.text.tokenizer import Tokenizer
from draftline_engine.tools.syntax import NAME

# One layout: models loop on free whitespace, and text that is forced costs no step.
LAYOUT = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}

# llguidance takes these options of a rule, and leaves it to the server to act on them.
UNHEEDED_OPTION = re.compile(
    r"^[ \t]*[\w?!-]+[ \t]*\[(?:[^\]\n]*?[, \t])?(stop|temperature)[ \t]*=", re.MULTILINE
)


class Grammar(NamedTuple):
    field: str  # To blame if it does not compile.
    lark: str


class Schema(NamedTuple):
    field: str
    rule: str  # Its expansion in Lark.

    @classmethod
    def of(cls, field: str, schema: Any) -> "Schema":
        schema = {} if schema is True else schema
        if not isinstance(schema, dict):
            raise InvalidRequest(f"{field} must be a JSON object")
        try:
            return cls(field, f"%json {write_json(narrowed(schema) | {'x-guidance': LAYOUT})}")
        except OverflowError as error:
            raise InvalidRequest(f"{field} is not supported: {error}") from None

    @property
    def grammar(self) -> Grammar:
        return Grammar(self.field, f"start: {self.rule}")


def answer_grammar(sampling: SamplingParams) -> Grammar | None:
    if sampling.json_schema is not None:
        field = "sampling.json_schema"
        return Schema.of(field, read_json(field, sampling.json_schema)).grammar
    if sampling.regex is not None:
        from llguidance import regex_to_lark

        return Grammar("sampling.regex", f"start: /{regex_to_lark(sampling.regex, '')}/")
    if sampling.grammar is not None:
        if option := UNHEEDED_OPTION.search(sampling.grammar):
            raise InvalidRequest(f"sampling.grammar may not give a rule the option {option[1]}")
        return Grammar("sampling.grammar", sampling.grammar.removeprefix("\ufeff"))
    return None


def argument_schemas(tools: Sequence[Tool], choice: ToolChoice) -> dict[str, Schema]:
    """For each tool that may be called."""
    schemas = {}
    for index, tool in enumerate(tools):
        field = f"tools[{index}].parameters"
        schema = read_object(field, tool.schema)
        if schema.setdefault("type", "object") not in ("object", ["object"], ["object", "null"]):
            raise InvalidRequest(f"{field} must have the type object")
        if choice.name in ("", tool.name):
            schemas[tool.name] = Schema.of(field, schema | {"type": "object"})
    return schemas


def calls_grammar(arguments: dict[str, Schema], request: Request, tokenizer: Tokenizer) -> Grammar:
    def literal(text: str) -> str:
        parts = tokenizer.split_markers(text)
        return " ".join(
            f"<[{tokenizer.markers[p]}]>" if p in tokenizer.markers else write_json(p) for p in parts
        )

    syntax, choice = tokenizer.dialect.syntax, request.tool_choice
    # Blanks between free text and a call belong to neither.
    start = [] if choice.is_required or request.sampling.constraints else [r"/\s{1,4}/?"]
    start += [f"{literal(syntax.optional_marker)}?"] * (syntax.optional_marker in tokenizer.markers)
    start += [literal(syntax.opening), "call"]
    if syntax.separator is not None and not (choice.name or choice.single_call):
        start.append(f"({literal(syntax.separator)} call){{0,{MAX_TOOLS - 1}}}")
    rules = [
        f"start: {' '.join(start)} {literal(syntax.closing)}",
        f"call: ({' | '.join(f'tool{index}' for index in range(len(arguments)))}) {literal(syntax.tail)}",
    ]
    for index, (name, schema) in enumerate(arguments.items()):
        heads = " | ".join(literal(head.replace(NAME, name)) for head in syntax.heads)
        rules.append(f"tool{index}: ({heads}) {schema.rule}")
    return Grammar("tools", "\n".join(rules))
