"""Varied JSON schemas, and a check of a text against one by a library that is not the server's."""

import json

from jsonschema import Draft202012Validator

STRING, INTEGER, NUMBER, BOOLEAN = ({"type": kind} for kind in ("string", "integer", "number", "boolean"))


def record(**properties):
    required = list(properties)
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def array(items, **bounds):
    return {"type": "array", "items": items, **bounds}


def formatted(kind):
    return {"type": "string", "format": kind}


WEATHER = record(
    city=STRING, unit={"enum": ["celsius", "fahrenheit"]}, days=INTEGER | {"minimum": 1, "maximum": 9}
)
NUMBER_OR_ITS_TEXT = {"type": ["string", "integer"], "pattern": "^-?(?:0|[1-9]\\d*)$"}

SCHEMAS = {
    "flat": WEATHER,
    "nested": record(order=record(id=INTEGER, buyer=record(name=STRING, address=record(zip=STRING)))),
    "optional": {"type": "object", "properties": {"a": BOOLEAN, "b": NUMBER}, "additionalProperties": False},
    "array of records": array(record(x=INTEGER, y=INTEGER), minItems=2, maxItems=4),
    "tuple": {
        "type": "array",
        "prefixItems": [STRING, NUMBER, {"type": "null"}],
        "items": False,
        "minItems": 3,
    },
    "definitions": record(start={"$ref": "#/$defs/at"}, end={"$ref": "#/$defs/at"})
    | {"$defs": {"at": record(row=INTEGER, column=INTEGER)}},
    "recursive": record(label=BOOLEAN, children=array({"$ref": "#"}, maxItems=2)),
    "mixed enum": {"enum": ["red", "reddish", 7, 7.5, None, True, {"k": [1]}]},
    "unicode": record(
        **{"名前": {"enum": ["東京", "Zürich", "🙂", "Ελλάδα"]}, 'a "b"\n': {"const": "\\é\t"}}
    ),
    "markers as text": record(**{"<|im_end|>": {"const": "<|im_start|></tool_call>"}}),
    "lengths": record(code=STRING | {"minLength": 3, "maxLength": 5}),
    "pattern": record(plate=STRING | {"pattern": "^[A-Z]{2}-[0-9]{3}$"}),
    "ranges": record(
        share=NUMBER | {"exclusiveMinimum": 0, "maximum": 1},
        double=NUMBER | {"minimum": -1.7976931348623157e308, "maximum": 3.4028235e38},
        long=INTEGER | {"minimum": -(2**63), "maximum": 2**63 - 1},
        step=INTEGER | {"multipleOf": 5, "minimum": -20, "maximum": 120},
    ),
    "any of": {"anyOf": [record(kind={"const": "dot"}), record(kind={"const": "line"}, length=NUMBER)]},
    "all of": {"allOf": [{"properties": {"a": INTEGER}, "required": ["a"]}, record(a={"minimum": 10})]},
    "map": {"type": "object", "additionalProperties": BOOLEAN, "minProperties": 1},
    "anything": {},
    # As System.Text.Json's JsonSchemaExporter writes them.
    ".NET record": {
        "type": ["object", "null"],
        "properties": {
            "Id": formatted("uuid"),
            "Placed": formatted("date-time"),
            "Note": {"type": ["string", "null"], "default": None},
            "Status": {"enum": ["Open", "Paid"]},
        },
        "required": ["Id", "Placed"],
    },
    ".NET web defaults": {
        "type": ["object", "null"],
        "properties": {
            "count": NUMBER_OR_ITS_TEXT,
            "wait": {
                "$comment": "Represents a System.TimeSpan value.",
                "type": "string",
                "pattern": "^-?(\\d+\\.)?\\d{2}:\\d{2}:\\d{2}(\\.\\d{1,7})?$",
            },
            "extra": True,
        },
        "required": ["count", "wait"],
    },
    ".NET recursion": {
        "type": ["object", "null"],
        "properties": {
            "Day": formatted("date"),
            "Parts": {
                "type": "array",
                "items": {
                    "type": ["object", "null"],
                    "properties": {"Day": formatted("date"), "Parts": {"$ref": "#/properties/Parts"}},
                    "required": ["Day", "Parts"],
                },
            },
        },
        "required": ["Day", "Parts"],
    },
}


def validate(text, schema):
    Draft202012Validator(schema, format_checker=Draft202012Validator.FORMAT_CHECKER).validate(
        json.loads(text)
    )


def brevity(tokenizer):
    """Biases with which a random model closes what it opens."""
    return {tokenizer.encode(closer)[-1]: bias for closer, bias in {'"': 5, "}": 5, "]": 4, ",": 3}.items()}
