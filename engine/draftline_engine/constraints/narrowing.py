"""Narrows a schema where llguidance would write what does not fit it."""

from typing import Any

from draftline_engine.constraints.screening import screen_pattern
from draftline_engine.errors import InvalidRequest

# It allows the year 0, a 29th of February in any year, a 60th second in any minute, and a small t and z.
_FOURTH = "(?:0[48]|[2468][048]|[13579][26])"
_YEAR = "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_DAY = "(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
_DATE = f"(?:{_YEAR}-{_DAY}|(?:[0-9]{{2}}{_FOURTH}|{_FOURTH}00)-02-29)"
_ZONE = "(?:Z|[+-](?:(?:0[0-9]|1[0-3]):[0-5][0-9]|14:00))"
_TIME = rf"(?:[01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](?:\.[0-9]{{1,9}})?{_ZONE}"
PATTERNS = {"date": f"^{_DATE}$", "time": f"^{_TIME}$", "date-time": f"^{_DATE}T{_TIME}$"}

EXACT = 2**53 - 1  # It holds numbers as doubles.
LOWER_BOUNDS, UPPER_BOUNDS = ("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")

DATA_KEYWORDS = ("const", "enum", "default", "examples")
NAMING_KEYWORDS = ("properties", "patternProperties", "$defs", "definitions")


def narrowed(field: str, schema: Any) -> Any:
    if isinstance(schema, list):
        return [narrowed(field, each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    result = {keyword: _narrowed_below(field, keyword, value) for keyword, value in schema.items()}
    kind, others = schema.get("format"), result.get("allOf", [])
    if isinstance(kind, str) and kind in PATTERNS and isinstance(others, list):
        result["allOf"] = [*others, {"pattern": PATTERNS[kind]}]
    return result


def _narrowed_below(field: str, keyword: str, value: Any) -> Any:
    if keyword == "pattern" and isinstance(value, str):
        screen_pattern(field, value)
    if keyword in NAMING_KEYWORDS and isinstance(value, dict):
        for pattern in value if keyword == "patternProperties" else ():
            screen_pattern(field, pattern)
        return {name: narrowed(field, schema) for name, schema in value.items()}
    if keyword in LOWER_BOUNDS + UPPER_BOUNDS and isinstance(value, int | float):
        value = max(value, -EXACT) if keyword in LOWER_BOUNDS else min(value, EXACT)
    if keyword in ("const", "enum", *LOWER_BOUNDS, *UPPER_BOUNDS) and _is_inexact(value):
        raise InvalidRequest(f"{field} is not supported: {keyword} holds an integer beyond ±{EXACT}")
    return value if keyword in DATA_KEYWORDS else narrowed(field, value)


def _is_inexact(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_is_inexact, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int) and abs(value) > EXACT
