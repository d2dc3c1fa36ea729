"""The grammar of a tool's arguments in Gemma's notation, which differs from JSON in its strings and keys."""

from collections.abc import Sequence
from functools import cached_property

from strata.chat.grammars.builder import COLON, COMMA, literal
from strata.chat.grammars.json_arguments import UNTRACKED_KEYWORDS, JsonArguments
from strata.chat.grammars.limits import UnenforceableError
from strata.chat.grammars.strings import ANYTHING, STRING_KEYWORDS, bounded_string
from strata.chat.parsing.gemma_values import QUOTE, write_value
from strata.chat.schemas import Variant

_SCALARS = frozenset({"integer", "number", "boolean", "null"})
_CONTAINER_KEYWORDS = (
    *UNTRACKED_KEYWORDS,
    "minItems",
    "maxItems",
    "items",
    "additionalProperties",
    "required",
)


class GemmaArguments(JsonArguments):
    """Writes the rules for the values in one tool's schema."""

    _other_key = "/[^\\s:<>{}\\[\\],\"'][^:<{},\\n]{0,254}/"

    def _key(self, key: str) -> str:
        return key if key.replace("-", "_").replace(".", "_").isidentifier() else write_value(key)

    def _plain(self, variants: Sequence[Variant]) -> str:
        alternatives: list[str] = []
        for variant in variants:
            if variant.listed_values is not None:
                alternatives += [self._spelled(write_value(value)) for value in variant.listed_values]
                continue
            if "string" in variant.types:
                alternatives.append(self._string(variant if self._strict else Variant([])))
            if scalars := sorted(variant.types & _SCALARS):
                alternatives.append(super()._plain([Variant([*variant.parts, {"type": scalars}])]))
            if "null" in variant.named_types:  # as its templates show earlier calls
                alternatives.append('"None"')
            for kind in sorted(variant.types & {"object", "array"}):
                for keyword in _CONTAINER_KEYWORDS if self._strict else ():
                    if any(
                        value not in (True, {}, []) or type(value) is int
                        for value in variant.values_of(keyword)
                    ):
                        raise UnenforceableError(f"`{keyword}` cannot apply here in this model's calls")
                alternatives.append(self._free_form[kind])
        if not alternatives:
            raise UnenforceableError("one of its values can be nothing")
        return self._builder.rule(*alternatives)

    def _spelled(self, text: str) -> str:
        return f" {self._builder.tag(QUOTE)} ".join(
            literal(part) if part else "" for part in text.split(QUOTE)
        )

    def _string(self, variant: Variant) -> str:
        builder, quote = self._builder, self._builder.tag(QUOTE)
        text = bounded_string(variant, without=QUOTE) if variant.has(*STRING_KEYWORDS) else f"/{ANYTHING}/"
        if QUOTE in builder.controls:
            return f"{quote} {builder.terminal(text)} {quote}"
        return builder.rule(f"{quote} {text} {quote}", options="[lazy]")

    @cached_property
    def _free_form(self) -> dict[str, str]:
        """The rules for any object and any array."""
        builder, value = self._builder, self._builder.new_name()
        member = builder.rule(f"{self._other_key} {COLON} {value}")
        rules = {
            "object": builder.rule(f'"{{" ({member} ({COMMA} {member})*)? "}}"'),
            "array": builder.rule(f'"[" ({value} ({COMMA} {value})*)? "]"'),
        }
        scalar = builder.json({"type": sorted(_SCALARS)}, self._options)
        builder.define(value, [*rules.values(), self._string(Variant([])), scalar])
        return rules
