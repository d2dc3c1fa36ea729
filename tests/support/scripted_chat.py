"""The engine's handling of chats without a worker: prompts, and replies that a test dictates or draws."""

import asyncio
import json
from collections import Counter

import numpy as np

import strata
from strata.chat.tokenizer import Tokenizer
from strata.engine.requests.text import TextProcessor
from strata.engine.requests.validation import RequestValidator
from strata.engine.scheduling.request_state import RequestUpdate
from strata.weights.gguf_files.model_file import open_model
from strata.worker.messages import SampledToken, StepOutput
from tests.support import chat_models

HI = [{"role": "user", "content": "hi"}]
QWEN_TAGS = ("<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>")


class ForbiddenError(Exception):
    """The masks do not let the model go on with this text."""


class Outcome:
    def __init__(self, events, ids):
        def of_kind(*kinds):
            return [event for event in events if isinstance(event, kinds)]

        self.ids = ids
        self.text = "".join(event.text for event in of_kind(strata.Token, strata.Done))
        self.reasoning = "".join(event.text for event in of_kind(strata.Reasoning))
        self.tool_calls = of_kind(strata.ToolCall)
        self.calls = [(call.name, json.loads(call.arguments)) for call in self.tool_calls]
        self.finish_reason = events[-1].finish_reason


class ScriptedChat:
    def __init__(self, path):
        file = open_model(path)
        self.tokenizer = Tokenizer.from_model(file)
        self.text = TextProcessor(file, self.tokenizer.size)
        self._validator = RequestValidator.of_model(
            {}, vocab_size=self.tokenizer.size, max_context=1 << 20, stop_ids=self.text.stop_ids,
            thinks_by_default=False, turn_ends=self.text.turn_ends,
        )  # fmt: skip
        self._end = max(self.text.stop_ids)
        pieces = {self.tokenizer.piece(token): token for token in range(self.tokenizer.size)}
        self._tokens = pieces | {tag.encode(): token for tag, token in self.tokenizer.controls.items()}

    @classmethod
    def of(cls, folder, dialect="markup", source=None, user_defined=()):
        return cls(chat_models.write(folder, dialect, source, user_defined))

    def prepare(self, messages=HI, **options):
        return self.text.chat_reply(self._validator, messages, options)

    def prompt_ids(self, messages=HI, **options):
        return self.text.encode_chat(messages, options, self._validator.max_context)

    def prompt(self, messages=HI, **options):
        """Its text, with each control token and tag token in «these» brackets."""
        ids = self.prompt_ids(messages, **options)
        spelled = {token: self.tokenizer.decode([token], special=True) for token in Counter(ids)}
        tags = {token: f"«{tag}»".encode() for token, tag in spelled.items() if tag in self.tokenizer.tags}
        return b"".join(tags.get(token) or self.tokenizer.piece(token) for token in ids).decode()

    def say(self, text, messages=HI, **options):
        """The model writes `text` and stops. It takes the longest token that the masks allow."""
        data, at = text.encode(), 0

        def choose(allowed):
            nonlocal at
            if at == len(data) and allowed[self._end]:
                return self._end
            for end in range(min(at + 32, len(data)), at, -1):
                token = self._tokens.get(data[at:end])
                if token is not None and allowed[token]:
                    at = end
                    return token
            raise ForbiddenError(data[at:].decode(errors="replace"))

        return self._run(self.prepare(messages, **options), choose)

    def babble(self, seed, messages=HI, **options):
        """The model writes any allowed token, with a liking for those that close something."""
        rng, weights = np.random.default_rng(seed), np.ones(self.tokenizer.size)
        weights[[*b'"]}\n', self._end]] = 30

        def choose(allowed):
            chances = weights * allowed
            return int(rng.choice(len(chances), p=chances / chances.sum()))

        return self._run(self.prepare(messages, **options), choose)

    def _run(self, reply, choose):
        request, ids, ended = reply.request, [], False
        while not ended:
            mask = request.masks()[0] or b"\xff" * self.tokenizer.size
            allowed = np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little")[: self.tokenizer.size]
            ids.append(token := choose(allowed))
            reason = (
                "stop" if token in request.stop_ids else "length" if len(ids) == request.max_tokens else None
            )
            if not reason:
                request.advance_grammar([token])
            ended = reply.advance(
                RequestUpdate(request, False, [], [SampledToken(token, 0.0, [])], reason), 0.0, StepOutput([])
            )
        return Outcome(asyncio.run(_events(reply)), ids)


async def _events(reply):
    await reply.parse()
    events = [await reply.read()]
    while not isinstance(events[-1], strata.Done):
        events.append(await reply.read())
    return events
