"""Chooses the chat format for a model's template."""

from strata.chat.formats.base import ChatFormat
from strata.chat.formats.deepseek_r1 import DeepSeekR1
from strata.chat.formats.gemma import Gemma
from strata.chat.formats.glm import Glm
from strata.chat.formats.granite import Granite
from strata.chat.formats.harmony import Harmony
from strata.chat.formats.llama3 import Llama3
from strata.chat.formats.minimax import MiniMax
from strata.chat.formats.mistral import Mistral
from strata.chat.formats.qwen_markup import QwenMarkup
from strata.chat.formats.tagged_json import TaggedJson
from strata.chat.turns import Fit

# The first that recognises a template is its format.
FORMATS: tuple[type[ChatFormat], ...] = (
    QwenMarkup, Glm, MiniMax, Harmony, Gemma, TaggedJson, Granite, Mistral, DeepSeekR1, Llama3,
)  # fmt: skip


class Unrecognised(TaggedJson):
    """The format that any other template gets."""

    name = "unrecognised"
    # Its own way of showing tools would teach the model a form that we cannot read.
    fit = Fit(tools_as_text=True, calls_as_text=True, results_as_text=True)


def format_of(source: str, sample: str) -> ChatFormat:
    """Returns the format of the template `source`. `sample` is its rendering of tools and a call."""
    return next((kind for kind in FORMATS if kind.recognises(source, sample)), Unrecognised)(source)
