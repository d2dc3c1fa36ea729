"""Answers questions about a tool's JSON schema, with its references followed and its unions taken apart.

A schema comes from a client and may be malformed in any way, so nothing here raises. No I/O.
"""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any
from urllib.parse import unquote

from llguidance import LLMatcher, LLTokenizer

Keywords = Mapping[str, Any]

TYPES = frozenset({"null", "boolean", "integer", "number", "string", "array", "object"})

# Keywords that combine other schemas, which `Schema.variants` takes apart.
COMBINERS = frozenset({"$ref", "allOf", "anyOf", "oneOf", "if", "then", "else"})
# Keywords that say nothing about which values are valid.
ANNOTATIONS = frozenset({
    "$anchor", "$comment", "$defs", "$id", "$schema", "default", "definitions", "deprecated", "description",
    "examples", "id", "title", "x-guidance",
})  # fmt: skip

# Keywords whose value is a mapping of schemas, and those whose value is a schema or a list of them.
_NAMED_CHILDREN = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
_CHILDREN = (
    "items", "prefixItems", "additionalItems", "contains", "unevaluatedItems", "additionalProperties",
    "propertyNames", "unevaluatedProperties", "allOf", "anyOf", "oneOf", "not", "if", "then", "else",
)  # fmt: skip

# Tools often name their types as a programming language does.
_TYPE_ALIASES = {
    "str": "string",
    "int": "integer",
    "float": "number",
    "bool": "boolean",
    "list": "array",
    "dict": "object",
}
# What the author of a schema without a `type` meant, going by its other keywords.
_TYPE_HINTS = {
    "properties": {"object"},
    "items": {"array"},
    "pattern": {"string"},
    "format": {"string"},
    "minLength": {"string"},
    "maxLength": {"string"},
    "minimum": {"integer", "number"},
    "maximum": {"integer", "number"},
}
_PYTHON_TYPES = {
    type(None): "null", bool: "boolean", int: "integer", float: "number", str: "string", list: "array",
}  # fmt: skip
_MAX_STEPS = 20_000  # in taking one schema apart; nested unions multiply


def type_of(value: object) -> str:
    """The JSON type of a decoded value."""
    return _PYTHON_TYPES.get(type(value), "object")


class Variant:
    """One branch of a schema's unions: schemas that must all hold, whose `COMBINERS` are already applied."""

    def __init__(self, parts: Sequence[Keywords]) -> None:
        self.parts = parts

    def has(self, *keywords: str) -> bool:
        return any(keyword in part for part in self.parts for keyword in keywords)

    def values_of(self, keyword: str) -> list[Any]:
        return [part[keyword] for part in self.parts if keyword in part]

    @cached_property
    def listed_values(self) -> list[Any] | None:
        """The values that `enum` and `const` allow, or None if there is neither.

        A list with no value of the named type is its author's slip, as `enum` beside `"type": "array"` is.
        """
        lists = [[value] for value in self.values_of("const")]
        lists += [values for values in self.values_of("enum") if isinstance(values, list)]
        if not lists:
            return None
        first, *others = sorted(lists, key=len)
        allowed = [set(map(repr, other)) for other in others]
        listed = [value for value in first if all(repr(value) in other for other in allowed)]
        typed = [value for value in listed if type_of(value) in self.named_types]
        return None if listed and not typed else typed

    @cached_property
    def named_types(self) -> frozenset[str]:
        """The JSON types that `type` allows. A schema that allows "number" also has "integer"."""
        return TYPES.intersection(*map(_named_types, self.parts))

    @cached_property
    def types(self) -> frozenset[str]:
        """The JSON types that a value may have."""
        if self.listed_values is not None:
            return frozenset(map(type_of, self.listed_values))
        if self.named_types == TYPES:
            hinted = [hint for keyword, hint in _TYPE_HINTS.items() if self.has(keyword)]
            return frozenset().union(*hinted) or TYPES
        return self.named_types

    @cached_property
    def required(self) -> list[str]:
        lists = [names for names in self.values_of("required") if isinstance(names, list)]
        return list(dict.fromkeys(name for names in lists for name in names if isinstance(name, str)))

    @cached_property
    def keys(self) -> list[str]:
        """The names of an object's declared properties, in the schema's order."""
        declared = [name for part in self.parts for name in _mapping(part.get("properties"))]
        return list(dict.fromkeys(declared + self.required))

    def property(self, key: str) -> list[object]:
        """The schemas that the value under `key` must all match."""
        found: list[object] = []
        for part in self.parts:
            patterns = _mapping(part.get("patternProperties"))
            own = [schema for pattern, schema in patterns.items() if matches_string("pattern", pattern, key)]
            if key in _mapping(part.get("properties")):
                own.append(part["properties"][key])
            found += own or [part.get("additionalProperties", True)]
        return found


class Schema:
    """A whole schema, within which references are resolved."""

    def __init__(self, root: Keywords) -> None:
        self.root = root

    @cached_property
    def objects(self) -> list[Variant]:
        """The variants of a tool's arguments. There is at least one."""
        found = [variant for variant in self.variants([self.root]) or () if "object" in variant.types]
        return found or [Variant([self.root])]

    @cached_property
    def keys(self) -> set[str]:
        """The names of the arguments that any of those variants declares."""
        return {key for variant in self.objects for key in variant.keys}

    def variants(self, schemas: Sequence[object]) -> list[Variant] | None:
        """The ways in which a value can match all of `schemas`, or None if there are too many to list."""
        found: list[Variant] = []
        # Each branch holds the schemas still to take apart, and those that have been.
        branches: list[tuple[list[object], dict[int, Keywords]]] = [(list(reversed(schemas)), {})]
        for _ in range(_MAX_STEPS):
            if not branches:
                return found
            waiting, parts = branches[-1]
            if not waiting:
                found.append(Variant(list(parts.values())))
                branches.pop()
            elif (part := waiting.pop()) is False:
                branches.pop()
            elif isinstance(part, _Union):
                branches.pop()
                branches += [([*waiting, *option], dict(parts)) for option in reversed(part.options)]
            elif isinstance(part, Mapping) and id(part) not in parts:  # a reference may lead back
                parts[id(part)] = part
                waiting += reversed(self._combined(part))
        return None

    def resolve(self, reference: str) -> object | None:
        """The part that a `$ref` points to, or None if it lies elsewhere or nowhere."""
        address, _, fragment = reference.partition("#")
        target: object = self._by_name.get(address) if address else self.root
        if fragment and not fragment.startswith("/"):
            return self._by_name.get(f"#{fragment}")
        for step in unquote(fragment).split("/")[1:]:
            if isinstance(target, list) and step.isdecimal() and len(step) < 10 and int(step) < len(target):
                target = target[int(step)]
            else:
                target = _mapping(target).get(step.replace("~1", "/").replace("~0", "~"))
        return target

    def standalone(self, part: object) -> dict[str, Any]:
        """A copy of `part` that brings along whatever it refers to. A dangling reference is kept."""
        names: dict[int, str] = {}
        targets: list[object] = []

        def copy(schema: object) -> object:
            if not isinstance(schema, Mapping):
                return schema
            rules = {key: value for key, value in schema.items() if key not in ANNOTATIONS}
            copied = with_children(rules, copy)
            reference = schema.get("$ref")
            if isinstance(reference, str) and (target := self.resolve(reference)) is not None:
                if id(target) not in names:
                    names[id(target)] = f"#/$defs/_{len(targets)}"
                    targets.append(target)
                copied["$ref"] = names[id(target)]
            return copied

        whole = copy(part)
        definitions = {f"_{number}": copy(target) for number, target in enumerate(targets)}  # which grow
        return {"allOf": [whole], "$defs": definitions}

    def _combined(self, part: Keywords) -> list[object]:
        """The other schemas that `part` brings in."""
        combined: list[object] = []
        if isinstance(reference := part.get("$ref"), str):
            combined.append(self.resolve(reference))
        if isinstance(part.get("allOf"), list):
            combined += part["allOf"]
        for keyword in ("anyOf", "oneOf"):
            if isinstance(part.get(keyword), list):
                combined.append(_Union([[option] for option in part[keyword]]))
        if "if" in part:
            combined.append(_Union([[part.get("then"), part["if"]], [part.get("else")]]))
        return combined

    @cached_property
    def _by_name(self) -> dict[str, object]:
        """The parts that have an `$id` or an `$anchor`."""
        named: dict[str, object] = {}
        for _, part in walk(self.root):
            if isinstance(part.get("$id"), str):
                named.setdefault(part["$id"], part)
            if isinstance(part.get("$anchor"), str):
                named.setdefault(f"#{part['$anchor']}", part)
        return named


class _Union:
    """A union that waits to be taken apart. Each option is a list of schemas."""

    def __init__(self, options: list[list[object]]) -> None:
        self.options = options


def walk(root: Keywords) -> Iterator[tuple[tuple[str, ...], Keywords]]:
    """Every schema inside `root`, itself first, each with the steps of its JSON pointer."""
    waiting: list[tuple[tuple[str, ...], object]] = [((), root)]
    while waiting:
        path, part = waiting.pop()
        if isinstance(part, Mapping):
            yield path, part
            waiting += reversed([((*path, *steps), child) for steps, child in _children(part)])


def with_children(part: Keywords, change: Callable[[object], object]) -> dict[str, Any]:
    """A copy of `part` in which `change` has replaced each schema that lies directly inside it."""
    changed = dict(part)
    for keyword, value in part.items():
        if keyword in _NAMED_CHILDREN and isinstance(value, Mapping):
            changed[keyword] = {name: change(child) for name, child in value.items()}
        elif keyword in _CHILDREN:
            changed[keyword] = (
                [change(child) for child in value] if isinstance(value, list) else change(value)
            )
    return changed


def _children(part: Keywords) -> Iterator[tuple[tuple[str, ...], object]]:
    for keyword, value in part.items():
        if keyword in _NAMED_CHILDREN:
            yield from (((keyword, str(name)), child) for name, child in _mapping(value).items())
        elif keyword in _CHILDREN and isinstance(value, list):
            yield from (((keyword, str(index)), child) for index, child in enumerate(value))
        elif keyword in _CHILDREN:
            yield (keyword,), value


def _named_types(part: Keywords) -> frozenset[str]:
    given = part.get("type")
    spelled = [
        name.lower() for name in (given if isinstance(given, list) else [given]) if isinstance(name, str)
    ]
    names = {_TYPE_ALIASES.get(name, name) for name in spelled}
    if not names or not names <= TYPES:
        return TYPES
    if "number" in names:
        names.add("integer")
    if part.get("nullable") is True:  # OpenAPI's spelling
        names.add("null")
    return frozenset(names)


def _mapping(value: object) -> Keywords:
    return value if isinstance(value, Mapping) else {}


def matches_string(keyword: str, rule: object, text: str) -> bool | None:
    """Whether `text` fits a `pattern` or `format`. None if llguidance cannot tell. It never backtracks."""
    matcher = _string_matcher(keyword, rule).deep_copy() if isinstance(rule, str) else None
    if matcher is None or matcher.is_error():
        return None
    # llguidance wants DEL escaped, and Python leaves it as it is.
    spelled = list(json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f").encode(errors="replace"))
    return matcher.try_consume_tokens(spelled) == len(spelled) and matcher.is_accepting()


@lru_cache(maxsize=64)
def _string_matcher(keyword: str, rule: str) -> LLMatcher:
    grammar = json.dumps({"grammars": [{"json_schema": {"type": "string", keyword: rule}}]})
    return LLMatcher(LLTokenizer("byte"), grammar, log_level=0)
