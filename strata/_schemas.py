"""Lets a Python type stand for a JSON schema: a dataclass, a TypedDict, or msgspec's or pydantic's."""

from collections.abc import Mapping
from typing import Any, get_origin

import msgspec

from strata._errors import RequestError


def _is_type(value: object) -> bool:
    return isinstance(value, type) or get_origin(value) is not None


def schema_of(given: Any) -> Any:
    """Returns a type's schema. Anything else is returned as it is, to be checked as a schema."""
    if not _is_type(given):
        return given
    try:
        schema = (
            given.model_json_schema() if hasattr(given, "model_json_schema") else msgspec.json.schema(given)
        )
    except (TypeError, NameError) as error:
        raise RequestError(f"{given!r} has no JSON schema ({error}); give a schema instead") from None
    # Decoding would drop other keys, and a model that may invent them can go on until it is cut short.
    for each in schema, *schema.get("$defs", {}).values():
        if "properties" in each:
            each.setdefault("additionalProperties", False)
    # Chat templates look for the properties at the top.
    if name := schema.pop("$ref", "").removeprefix("#/$defs/"):
        schema = schema["$defs"][name] | schema
        if f'"#/$defs/{name}"'.encode() not in msgspec.json.encode(schema):
            del schema["$defs"][name]
    return {key: value for key, value in schema.items() if key != "$defs" or value}


def decoded(text: str, schema: Mapping[str, Any] | Any) -> Any:
    """Decodes JSON into the type that stands for its schema, or else into dicts and lists."""
    if hasattr(schema, "model_validate_json"):
        return schema.model_validate_json(text)
    return msgspec.json.decode(text, type=schema if _is_type(schema) else Any)
