"""Turns a caller's text or messages into a request, through the model's tokenizer and chat template."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from strata._checks import Checks
from strata._errors import ModelError, RequestError
from strata._types import Chat
from strata.chat.grammars.token_table import TokenTable
from strata.chat.infill import infill_prompt
from strata.chat.parsing.stream import TextStream
from strata.chat.template import ChatTemplate
from strata.chat.tokenizer import Tokenizer
from strata.engine.requests.chat import OPTIONS, ChatOptions, ChatPrompt, checked_contents
from strata.engine.requests.images import ImageReader
from strata.engine.requests.reply import Reply
from strata.engine.requests.validation import RequestValidator, given_options, stop_strings, too_long
from strata.engine.scheduling.prompt import Prompt
from strata.images.processors import ImageProcessor
from strata.weights.gguf_files.model_file import ModelFile
from strata.worker.messages import MAX_EXPECTED

_ALWAYS_COUNTED = 1 << 21  # characters, which take about a second
_MAX_CHARACTERS_PER_TOKEN = 32  # on average, in a longer prompt; prose and code have about 4
_ENDING_CHARACTERS = 4 * MAX_EXPECTED
_ENDING_MESSAGES = 32  # such as the results of many calls
_BANNED = -100.0  # a logit bias

_Infill = tuple[str, str, list[tuple[str, str]]]

_check = Checks(RequestError)


class TextProcessor:
    """Holds a model's tokenizer and chat template, either of which it may lack.

    Whatever encodes text can take seconds, so the engine calls it on a thread.
    """

    def __init__(
        self,
        file: ModelFile,
        vocab_size: int,
        images: ImageProcessor | None = None,
        template: str | None = None,
    ) -> None:
        """`template` replaces the file's own."""
        self._vocab_size = vocab_size
        self._tokenizer = Tokenizer.from_model(file)
        self.has_tokenizer = self._tokenizer is not None
        if self._tokenizer is None and images:
            raise ModelError(
                f"{file.path} has no tokenizer, so no message can show it an image; leave out the mmproj"
            )
        if self._tokenizer is None and template:
            raise ModelError(f"{file.path} has no tokenizer, so it can use no chat template; leave that out")
        if self._tokenizer is None:
            self.template = None
            end = file.integer("tokenizer.ggml.eos_token_id", -1)
            self.stop_ids = self.turn_ends = frozenset([end] if 0 <= end < vocab_size else [])
        elif self._tokenizer.size > vocab_size:
            raise ModelError(
                f"{file.path} has {self._tokenizer.size:,} tokens, but weights for {vocab_size:,}; "
                "convert it again"
            )
        else:
            self.template = ChatTemplate.from_model(file, self._tokenizer, images, template)
            self._images = ImageReader(images, self._tokenizer)
            self.stop_ids, self.turn_ends = self._tokenizer.stop_ids, self._tokenizer.turn_ends
            self._token_table = TokenTable(self._tokenizer, vocab_size)
        self.thinks_by_default = self._thinks_by_default()

    def encode(self, text: str, max_context: int, *, special: bool = True, add_bos: bool = True) -> list[int]:
        """Returns the token ids of a text. One that is far too long for `max_context` is refused unread."""
        if not isinstance(text, str):
            raise _check.refusal("the text", "a string", text)
        tokenizer = self._require_tokenizer("give the prompt as token ids")
        _refuse_huge(len(text), max_context)
        return tokenizer.encode(text, special=special, add_bos=add_bos)

    def encode_chat(
        self, messages: Sequence[Mapping[str, Any]], options: Mapping[str, Any], max_context: int
    ) -> list[int]:
        """Returns the token ids of the prompt that `chat_reply` would make of these messages."""
        if unknown := options.keys() - Chat.__annotations__.keys():
            raise RequestError(f"there is no chat option {min(unknown)!r}")
        return self._chat_prompt(messages, ChatOptions.checked(options), max_context, options)[1].ids

    def encode_infill(
        self, prefix: str, suffix: str, files: Sequence[tuple[str, str]], max_context: int
    ) -> list[int]:
        """Returns the token ids of the prompt for the text between `prefix` and `suffix`."""
        wanted = "strings, and pairs of a name and a text"
        given = _check.value("the prefix, suffix and files", (prefix, suffix, files), _Infill, wanted)
        if len(files) > max_context:
            raise too_long(f"{len(files)} files", max_context)
        _refuse_huge(
            len(prefix) + len(suffix) + sum(len(name) + len(text) for name, text in files), max_context
        )
        return infill_prompt(self._require_tokenizer("give the prompt as token ids"), *given)

    def likely_ending(self, prompt: object) -> list[int]:
        """Guesses the last ids of a prompt that nobody has checked: of ids, a text or messages.

        It is quick however long that is, and gives none for what it cannot read.
        """
        if isinstance(prompt, list | tuple) and prompt and type(prompt[-1]) is int:
            return [
                each for each in prompt[-MAX_EXPECTED:] if type(each) is int and 0 <= each < self._vocab_size
            ]
        with suppress(RequestError):
            if isinstance(prompt, list | tuple):
                contents = checked_contents(prompt[-_ENDING_MESSAGES:])
                prompt = "\n".join(each[-_ENDING_CHARACTERS:] for each in contents)
            if isinstance(prompt, str) and self._tokenizer:
                return self._tokenizer.encode_quoted(prompt[-_ENDING_CHARACTERS:])[-MAX_EXPECTED:]
        return []

    def plain_reply(
        self, validator: RequestValidator, prompt: str | Sequence[int], sampling: Mapping[str, Any]
    ) -> Reply:
        """Checks the arguments of `Engine.generate`, and returns their request with its empty reply."""
        if stop := stop_strings(sampling.get("stop")):
            self._require_tokenizer("leave out the stop strings")
        if cut_off := sampling.get("cut_off"):
            self._require_tokenizer("leave out cut_off")
        ids = self.encode(prompt, validator.max_context) if isinstance(prompt, str) else prompt
        output = TextStream(self.piece, stop, cut_off=cut_off)
        return Reply(validator.request(ids, sampling), TextStream(self.piece), output)

    def chat_reply(
        self, validator: RequestValidator, messages: Sequence[Mapping[str, Any]], options: Mapping[str, Any]
    ) -> Reply:
        """Checks the arguments of `Engine.chat`, and returns their request with its empty reply."""
        chat, stop = ChatOptions.checked(options), stop_strings(options.get("stop"))
        prompt, tokens = self._chat_prompt(messages, chat, validator.max_context, options)
        template = self._require_template()
        sampling = {name: value for name, value in options.items() if name not in OPTIONS}
        biases = sampling.get("logit_bias") or {}
        if chat.tools and not chat.callable and isinstance(biases, Mapping):
            # The prompt shows tools that must not be called, so the tokens that open a call are banned.
            whole = self._token_table.tokenizer.split("".join(template.format.call_openers), special=True)
            sampling["logit_bias"] = {
                **{token: _BANNED for token in whole if isinstance(token, int)},
                **biases,
            }
        request = validator.request(tokens, sampling, thinks=prompt.thinks)
        if (chat.binds_answer or chat.binds_calls) and (request.mask or not request.stop_ids):
            raise RequestError("allowed_tokens and ignore_eos cannot go with a schema; leave them out")
        request.grammar = prompt.masker(self._token_table)
        spell = template.spell if chat.callable or template.format.thinking else self.piece
        output = TextStream(
            spell, stop, prompt.parser(), one_call=not chat.many_calls, cut_off=options.get("cut_off")
        )
        return Reply(request, TextStream(self.piece), output)

    def decode(self, ids: list[int], *, special: bool) -> str:
        """Returns the text of token ids, which is empty without a tokenizer."""
        return "" if self._tokenizer is None else self._tokenizer.decode(ids, special=special)

    def piece(self, token: int) -> bytes:
        """Returns the bytes of one token, which are empty without a tokenizer."""
        return b"" if self._tokenizer is None else self._tokenizer.piece(token)

    def _chat_prompt(
        self,
        messages: Sequence[Mapping[str, Any]],
        chat: ChatOptions,
        max_context: int,
        options: Mapping[str, Any],
    ) -> tuple[ChatPrompt, Prompt]:
        """Returns the rendered messages and their tokens. `options` say who may share work on images."""
        template = self._require_template()
        contents = [*checked_contents(messages), chat.reply_start, chat.reply_reasoning]
        if len(messages) > max_context:
            raise too_long(f"{len(messages)} messages", max_context)
        _refuse_huge(sum(map(len, contents)) + chat.characters, max_context)
        given = given_options(options, ("cache_salt", "cache_prompt"))
        salt = given.get("cache_salt", "")
        messages, images = self._images.read(messages, salt)
        try:
            prompt = ChatPrompt(template, messages, chat)
        except RecursionError:
            raise RequestError("the arguments of a call are nested too deeply; flatten them") from None
        _refuse_huge(prompt.characters, max_context)  # with what else the template has shown
        shown = [images[number] for number in prompt.image_numbers]
        return prompt, self._images.expanded(
            prompt.ids, shown, salt if given.get("cache_prompt", True) else None
        )

    def _thinks_by_default(self) -> bool:
        """Whether the reply to a chat with no options begins by thinking."""
        try:
            question = {"role": "user", "content": "Hi"}
            return ChatPrompt(self._require_template(), [question], ChatOptions.checked({})).thinks
        except RequestError:  # there is no template that works
            return False

    def _require_template(self) -> ChatTemplate:
        self._require_tokenizer("give the prompt as token ids")
        if self.template is None:
            raise RequestError("this model has no chat template; ask it to continue a plain prompt")
        return self.template

    def _require_tokenizer(self, remedy: str) -> Tokenizer:
        if self._tokenizer is None:
            raise RequestError(f"this model file has no tokenizer; {remedy}")
        return self._tokenizer


def _refuse_huge(characters: int, max_context: int) -> None:
    """Refuses a prompt that cannot possibly fit, before any time goes into tokenising it."""
    if characters > max(_ALWAYS_COUNTED, _MAX_CHARACTERS_PER_TOKEN * max_context):
        raise too_long(f"{characters} characters, too many to tokenise", max_context)
