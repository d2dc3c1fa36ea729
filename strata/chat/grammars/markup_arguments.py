"""The grammar of calls in a markup, where a string has no quotes."""

from collections.abc import Sequence

from strata._types import Tool
from strata.chat.grammars.builder import AnyOrder, Builder, any_literal, literal
from strata.chat.grammars.json_arguments import UNTRACKED_KEYWORDS, JsonArguments
from strata.chat.grammars.limits import UnenforceableError
from strata.chat.grammars.strings import ANYTHING, STRING_KEYWORDS, bounded_string, text_without
from strata.chat.parsing.markups import Markup
from strata.chat.parsing.values import to_json
from strata.chat.schemas import Variant

_OTHER_KEY = '/[^<>"\\n]{1,256}/'
_MAX_FORGIVEN = 16  # parameters before which the model may drop a tag; each is a lexeme to follow in all text


def markup_functions(builder: Builder, markup: Markup, tools: Sequence[Tool]) -> str:
    """A call of one of `tools`, from its function's opening tag on. It ends a block that is its own."""
    functions = []
    for tool in tools:
        rules = _Parameters(builder, markup, tool)
        arguments = builder.rule(*map(rules.of, rules.values.schema.objects))
        functions.append(f"{literal(markup.after_name(tool.name))} {arguments}")
    return builder.rule(f"{builder.tag(markup.function)} {builder.rule(*functions)}")


class _Parameters:
    """Writes the rules for all that follows a function's opening tag."""

    def __init__(self, builder: Builder, markup: Markup, tool: Tool) -> None:
        self.values = JsonArguments(builder, tool)
        self._builder, self._markup, self._tool = builder, markup, tool
        self._value_end = markup.padding + markup.parameter_end + markup.separator
        self._text = f"/(\\n{ANYTHING})?/" if markup.padding else f"/{ANYTHING}/"  # after its opening tag
        has_own_block = markup.block_end and not markup.shares_block
        self._block_end = f'"\\n" {builder.tag(markup.block_end)}' if has_own_block else ""

    def of(self, variant: Variant) -> str:
        """The parameters of one branch of the tool's schema, and the closing tags."""
        builder, markup = self._builder, self._markup
        members, others = self.values.members(variant), self.values.other_members(variant)
        untracked = [keyword for keyword in UNTRACKED_KEYWORDS if variant.has(keyword)]
        if self._tool.strict and untracked:
            raise UnenforceableError(
                f"`{untracked[0]}` cannot apply to all arguments together in this model's calls"
            )
        if variant.has("patternProperties"):
            others = [Variant([])]
        empty = f"{self._next(markup.function_end)} {self._block_end}"
        if not members and not others:
            return empty

        order = AnyOrder(list(members), variant.required, has_others=bool(others))
        # `member` begins at a parameter's key, `text` after its opening tag, and `after` after its closing
        # one.
        member, text, after = builder.new_name(), builder.new_name(), builder.new_name()

        def alternative(opening: str, variants: Sequence[Variant], state: str, condition: str) -> str:
            if any(map(self._is_free_text, variants)):
                return f"{opening} {text}::{state}{condition}"
            return f"{opening} {self._closed_value(variants)} {after}::{state}{condition}"

        rules = []
        for key, (state, condition) in order.members.items():
            rules.append(alternative(literal(markup.after_key(key)), members[key], state, condition))
        if others:
            other_key = f"({_OTHER_KEY} & ~{any_literal(variant.keys)})" if variant.keys else _OTHER_KEY
            opening, rest = (literal(part) if part else "" for part in markup.after_key("\0").split("\0"))
            rules.append(alternative(builder.terminal(f"{opening} {other_key} {rest}"), others, "_", ""))
        builder.define(f"{member}::_", rules)
        builder.define(
            f"{after}::_",
            [
                f"{literal(markup.parameter)} {member}::_{order.if_more}",
                f"{literal(markup.function_end)} {self._block_end}{order.if_complete}",
            ],
        )
        endings = [
            f"{self._text_before(literal(self._value_end + markup.parameter))} {member}::_{order.if_more}",
            f"{self._text_before_end()}{order.if_complete}",
        ]
        # A model that drops or misplaces a value's closing tag must still get the credit for the next one.
        slip = any_literal([markup.separator, markup.parameter_end]) if markup.separator else ""
        for key, (state, condition) in list(order.members.items())[:_MAX_FORGIVEN]:
            opening = self._text_before(f"{slip} {literal(markup.parameter + markup.after_key(key))}")
            endings.append(alternative(opening, members[key], state, condition))
        builder.define(f"{text}::_", endings)
        first = f"{self._next(markup.parameter)} {member}::0x0"
        return first if variant.required else f"({first} | {empty})"

    def _text_before(self, opening: str) -> str:
        """Free text and the tags that open the next parameter. A closing tag alone may be a quotation."""
        # While a required parameter is missing, this is what keeps the model from closing the call.
        no_early_end = text_without(self._value_end + "</")
        return self._builder.rule(f"{self._text} {opening} & {no_early_end}", options="[lazy]")

    def _text_before_end(self) -> str:
        builder, markup = self._builder, self._markup
        regular = builder.rule(
            f"{self._text} {literal(self._value_end + markup.function_end)}", options="[lazy]"
        )
        if not self._block_end or markup.block_end in builder.controls:
            return f"{regular} {self._block_end}"
        # A model that drops one of its closing tags could otherwise never stop.
        one_closer = f"({self._next(markup.function_end)} | {self._next(markup.parameter_end)})"
        slipped = builder.rule(f"{self._text} {one_closer} {self._next(markup.block_end)}", options="[lazy]")
        return builder.rule(f"{regular} {self._block_end}", slipped)

    def _is_free_text(self, variant: Variant) -> bool:
        """Whether a value may be any text. Bounds could cut one short, so only a strict tool has them."""
        is_bounded = self._tool.strict and variant.has(*STRING_KEYWORDS)
        return "string" in variant.types and variant.listed_values is None and not is_bounded

    def _closed_value(self, variants: Sequence[Variant]) -> str:
        """A value that its schema bounds, with its padding and its closing tag."""
        builder, markup, end = self._builder, self._markup, literal(self._value_end)
        texts, strings, as_json = list[str](), list[str](), list[Variant]()
        for variant in variants:
            if variant.listed_values is not None:
                texts += [each if isinstance(each, str) else to_json(each) for each in variant.listed_values]
                continue
            if "string" in variant.types:
                string = bounded_string(variant, without=markup.padding + markup.parameter_end)
                strings.append(builder.rule(f"{string} {end}", options="[lazy]"))
            if "boolean" in variant.types:  # as some templates show earlier calls
                texts += ["True", "False"]
            if others := sorted(variant.types - {"string"}):
                as_json.append(
                    Variant([*variant.parts, {"type": others}]) if "string" in variant.types else variant
                )
        if texts:
            strings.append(builder.terminal(f"{any_literal(texts)} {end}"))
        if as_json:
            strings.append(f"{self.values.value(as_json)} {end}")
        return f"{literal(markup.padding) if markup.padding else ''} {builder.rule(*strings)}"

    def _next(self, tag: str) -> str:
        return literal(self._markup.separator + tag)
