"""A schema's bounds on a string, for the notations in which it is not a JSON string."""

import re

from llguidance import regex_to_lark

from strata.chat.grammars.builder import literal
from strata.chat.grammars.limits import UnenforceableError
from strata.chat.schemas import Variant

ANYTHING = "(?s:.*)"
STRING_KEYWORDS = ("pattern", "format", "minLength", "maxLength")
# Counting costs llguidance memory for each character. A larger `maxLength` is only checked afterwards.
_MAX_COUNTED = 8192

_DATE = (
    r"[0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
    r"|([0-9]{2}(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)-02-29"
)
_TIME = r"([01][0-9]|2[0-3])(:[0-5][0-9]){2}(\.[0-9]{1,9})?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
_LABEL = r"[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_OCTET = r"(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_HEX = r"[0-9A-Fa-f]"
_GROUP = rf"{_HEX}{{1,4}}"
# With `before` groups before the `::` of an IPv6 address, up to 7 - `before` may follow it.
_SHORT_IPV6 = [
    ":".join([_GROUP] * before) + "::" + (rf"({_GROUP}(:{_GROUP}){{0,{6 - before}}})?" if before < 7 else "")
    for before in range(8)
]
# llguidance knows these formats only inside a JSON string.
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"({_DATE})T{_TIME}",
    "duration": r"P([0-9]+W|([0-9]+[YMD]){1,3}|([0-9]+[YMD]){0,3}T([0-9]+[HMS]){1,3})",
    "email": rf"[\w%+'-]+(\.[\w%+'-]+)*@{_LABEL}(\.{_LABEL})*",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": "|".join([rf"{_GROUP}(:{_GROUP}){{7}}", *_SHORT_IPV6]),
    "uuid": rf"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "uri": rf"[A-Za-z][A-Za-z0-9+.-]*:([\w.~:/?#\[\]@!$&'()*+,;=-]|%{_HEX}{{2}})*",
}
_ESCAPE_OR_CLASS = re.compile(r"\\.|\[\^?(?:\\.|[^\]\\])*\]")


def bounded_string(variant: Variant, without: str) -> str:
    """An expression for a lexeme: the strings that `variant` allows and that do not hold `without`."""
    expressions = [_search(pattern) for pattern in variant.values_of("pattern")]
    for name in variant.values_of("format"):
        if name not in _FORMATS:
            raise UnenforceableError(f"the format {name!r} is not known")
        expressions.append(_FORMATS[name])
    least = max(variant.values_of("minLength"), default=0)
    most = min((most for most in variant.values_of("maxLength") if most <= _MAX_COUNTED), default="")
    expressions.append(f"(?s:.{{{least},{most}}})")
    bounds = " & ".join(f"/{regex_to_lark(expression, 'dw')}/" for expression in expressions)
    return f"({bounds} & {text_without(without)})"


def text_without(text: str) -> str:
    return f"~(/{ANYTHING}/ {literal(text)} /{ANYTHING}/)"


def _search(pattern: str) -> str:
    """Makes a schema's pattern, which may match anywhere unless it has anchors, match a whole string."""
    bare = _ESCAPE_OR_CLASS.sub("", pattern)
    before = "" if "^" in bare else ANYTHING
    after = "" if "$" in bare else ANYTHING
    return f"{before}(?:{pattern}){after}"
