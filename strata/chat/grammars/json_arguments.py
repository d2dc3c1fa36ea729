"""The grammar of a tool's arguments as JSON.

llguidance writes an object's properties in the schema's order, so a model that begins with a later one
loses the optional ones before it. We therefore write objects, and the arrays and unions around them,
ourselves. Every other value is left to llguidance.
"""

from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

from strata._types import Tool
from strata.chat.grammars.builder import (
    BREAK,
    CALL_LAYOUT,
    COLON,
    COMMA,
    AnyOrder,
    Builder,
    Fidelity,
    any_literal,
    complaint,
    json_expression,
    literal,
)
from strata.chat.grammars.limits import UnenforceableError
from strata.chat.parsing.values import to_json
from strata.chat.schemas import ANNOTATIONS, COMBINERS, TYPES, Schema, Variant

# An object or array with one of these is left to llguidance.
UNTRACKED_KEYWORDS = ("enum", "const", "patternProperties", "minProperties", "maxProperties", "prefixItems")

_ANY_OBJECT = {"type": "object"}
_MAX_RULES = 20_000  # for one tool; unions and references multiply


class JsonArguments:
    """Writes the rules for the values in one tool's schema."""

    _other_key = r'/"[^"\\\x00-\x1F]{0,256}"/'

    def __init__(self, builder: Builder, tool: Tool) -> None:
        fidelity = builder.fidelity[tool.name]
        self.schema = Schema(_ANY_OBJECT if fidelity == Fidelity.ANY_ARGUMENTS else tool.parameters)
        self._builder = builder
        self._strict = tool.strict
        self._tries_parts = fidelity == Fidelity.BY_PART
        # A strict tool's whole schema has been checked, so its `oneOf`s cannot overlap.
        self._options = CALL_LAYOUT | {"lenient": not tool.strict, "coerce_one_of": True}
        self._names: dict[tuple[tuple[int, ...], ...], str] = {}  # by the parts of each variant
        self._waiting: deque[tuple[str, list[Variant]]] = deque()  # a schema may refer to itself

    def arguments(self) -> str:
        """The object that holds all of the arguments."""
        rule = self._builder.rule(*(self._container(variant, "object") for variant in self.schema.objects))
        self._write_waiting()
        return rule

    def value(self, variants: Sequence[Variant]) -> str:
        """A value that matches one of `variants`."""
        rule = self._named(list(variants))
        self._write_waiting()
        return rule

    def members(self, variant: Variant) -> dict[str, list[Variant]]:
        """What each declared property of an object may be. One that can have no value is left out."""
        members = {}
        for key in variant.keys:
            if variants := self.variants(variant.property(key)):
                members[key] = variants
            elif key in variant.required:
                raise UnenforceableError(f"no value is valid for the required property {key!r}")
        return members

    def other_members(self, variant: Variant) -> list[Variant]:
        """What an undeclared property may be.

        A model that writes one beside declared ones has made it up, unless the schema invites them.
        """
        # Empty `properties` mean no arguments at the top, and an object of free form further in.
        declares = variant.has("properties") and (variant.keys or variant in self.schema.objects)
        if declares and not variant.has("additionalProperties"):
            return []
        return self.variants(variant.values_of("additionalProperties"))

    def variants(self, schemas: Sequence[object]) -> list[Variant]:
        """The branches of a value's schemas that some value can match."""
        found = self.schema.variants(schemas)
        if found is None:
            raise UnenforceableError("its unions have too many combinations")
        possible = [variant for variant in found if variant.types]
        if self._strict and self._tries_parts:
            return [variant for variant in possible if self._compiles(self._whole([variant]))]
        return possible

    def _named(self, variants: list[Variant]) -> str:
        key = tuple(tuple(id(part) for part in variant.parts if _own_rules(part)) for variant in variants)
        if key not in self._names:
            if len(self._names) > _MAX_RULES:
                raise UnenforceableError("its unions and references have too many combinations")
            self._names[key] = self._builder.new_name()
            self._waiting.append((self._names[key], variants))
        return self._names[key]

    def _write_waiting(self) -> None:
        while self._waiting:
            name, variants = self._waiting.popleft()
            alternatives, plain = [], []
            for variant in variants:
                kinds = [kind for kind in ("object", "array") if _is_ours(variant, kind)]
                alternatives += [self._container(variant, kind) for kind in kinds]
                if not kinds:
                    plain.append(variant)
                elif others := sorted(variant.types.difference(kinds)):
                    plain.append(Variant([*variant.parts, {"type": others}]))
            if plain:
                alternatives.append(self._plain(plain))
            self._builder.define(name, alternatives)

    def _container(self, variant: Variant, kind: str) -> str:
        if not _is_ours(variant, kind):
            return self._plain([Variant([*variant.parts, {"type": kind}])])
        return self._object(variant) if kind == "object" else self._array(variant)

    def _object(self, variant: Variant) -> str:
        members, others = self.members(variant), self.other_members(variant)
        if not members:
            return self._plain([Variant([*variant.parts, _ANY_OBJECT])]) if others else '"{" "}"'
        builder, order = self._builder, AnyOrder(list(members), variant.required, has_others=bool(others))
        member, after = builder.new_name(), builder.new_name()
        alternatives = [
            f"{literal(self._key(key))} {COLON} {self._named(members[key])} {after}::{state}{condition}"
            for key, (state, condition) in order.members.items()
        ]
        if others:
            other_key = builder.terminal(f"{self._other_key} & ~{any_literal(map(self._key, variant.keys))}")
            alternatives.append(f"{other_key} {COLON} {self._named(others)} {after}::_")
        builder.define(f"{member}::_", alternatives)
        builder.define(f"{after}::_", [f"{COMMA} {member}::_{order.if_more}", f'"}}"{order.if_complete}'])
        return f'"{{" {member}::0x0' if variant.required else f'"{{" ({member}::0x0 | "}}")'

    def _key(self, key: str) -> str:
        return to_json(key)

    def _array(self, variant: Variant) -> str:
        least = max([0, *_counts(variant, "minItems")])
        most = min(_counts(variant, "maxItems"), default=None)
        items = self.variants(variant.values_of("items"))
        if not items or most == 0:
            return '"[" "]"'
        item = self._named(items)
        if most is not None and most <= 1:
            listed = item
        else:
            listed = f"{item} ({COMMA} {item}){{{max(least - 1, 0)},{'' if most is None else most - 1}}}"
        return f'"[" {listed} "]"' if least else f'"[" ({listed})? "]"'

    def _plain(self, variants: Sequence[Variant]) -> str:
        """A value that is left to llguidance."""
        schema = self._whole(variants)
        if self._tries_parts and not self._strict and not self._compiles(schema):
            schema = {"type": sorted(frozenset().union(*(variant.types for variant in variants)) or TYPES)}
        return self._builder.json(schema, self._options)

    def _whole(self, variants: Sequence[Variant]) -> dict[str, Any]:
        branches = [{"allOf": [True, *filter(None, map(_own_rules, variant.parts))]} for variant in variants]
        if not self._strict and any(each.has("nullable") and "null" in each.named_types for each in variants):
            branches.append({"allOf": [{"type": "null"}]})
        return self.schema.standalone({"anyOf": branches})

    def _compiles(self, schema: Mapping[str, Any]) -> bool:
        return not complaint(f"start: {json_expression(schema, self._options)}")


def call_object(
    builder: Builder, tools: Sequence[Tool], key: str = "arguments", id_pattern: str | None = None
) -> str:
    """A call of one of `tools` as `{"name": ..., KEY: ...}`. With `id_pattern`, an `id` may follow."""
    functions = [
        f"{literal(to_json(tool.name))} {COMMA} {literal(to_json(key))} {COLON} "
        f"{JsonArguments(builder, tool).arguments()}"
        for tool in tools
    ]
    quote, id_key, name_key = literal('"'), literal('"id"'), literal('"name"')
    call_id = f"({COMMA} {id_key} {COLON} {quote} {id_pattern} {quote})? " if id_pattern else ""
    return builder.rule(f'"{{" {name_key} {COLON} {builder.rule(*functions)} {call_id}"}}"')


def call_list(builder: Builder, tools: Sequence[Tool], *, many: bool, id_pattern: str | None = None) -> str:
    """A JSON list of such calls, which has one unless `many`."""
    call = call_object(builder, tools, id_pattern=id_pattern)
    further = f" ({COMMA} {call})*" if many else ""
    return f'{BREAK} "[" {call}{further} "]"'


def _is_ours(variant: Variant, kind: str) -> bool:
    """Whether `variant` is an object or array that we write the rules of."""
    if kind not in variant.types or variant.has(*UNTRACKED_KEYWORDS):
        return False
    if kind == "object":
        return variant.has("properties", "required") or any(
            isinstance(schema, Mapping) for schema in variant.values_of("additionalProperties")
        )
    items = variant.values_of("items")
    return bool(items) and all(isinstance(schema, Mapping) for schema in items)


def _own_rules(part: Mapping[str, Any]) -> dict[str, Any]:
    """What a part of a variant says beyond the schemas that it combines."""
    return {key: value for key, value in part.items() if key not in COMBINERS and key not in ANNOTATIONS}


def _counts(variant: Variant, keyword: str) -> list[int]:
    return [
        int(count) for count in variant.values_of(keyword) if isinstance(count, int | float) and count >= 0
    ]
