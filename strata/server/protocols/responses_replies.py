"""Writes replies in OpenAI's Responses protocol."""

import base64
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress

import strata
from strata.server.http.failures import Failure
from strata.server.http.streams import named_frame
from strata.server.protocols.blocks import Block, Blocks, Change
from strata.server.protocols.fields import Json
from strata.server.protocols.openai_fields import custom_input
from strata.server.protocols.replies import Writer, new_id
from strata.server.protocols.responses_tools import Origin

_SEAL = "strata:"
_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}


def seal(text: str) -> str:
    """Encodes thinking for `encrypted_content`. It needs no cipher: the client is shown the same text."""
    return _SEAL + base64.b64encode(text.encode()).decode()


def unseal(sealed: str | None) -> str | None:
    """Decodes what `seal` made. Returns None for what another server sealed."""
    with suppress(ValueError):
        if sealed and sealed.startswith(_SEAL):
            return base64.b64decode(sealed.removeprefix(_SEAL)).decode()
    return None


class ResponseWriter(Writer):
    """Writes one reply as a response, or as the events of its stream."""

    def __init__(
        self,
        settings: Json,
        origins: Mapping[str, Origin],
        *,
        seals: bool,
        keep: Callable[[str, list[Json]], None] | None = None,
    ) -> None:
        """`settings` are the request's fields that a response repeats. `keep` is given its id and output."""
        self._id = new_id("")
        self._head = {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": int(time.time()),
            **settings,
        }
        self._origins = origins
        self._seals = seals
        self._keep = keep
        self._blocks = Blocks()
        self._sent = 0
        self._cut: Block | None = None  # the one that the cap ended

    def whole(self, events: Sequence[strata.Event], done: strata.Done) -> Json:
        for event in events:
            self._follow(event)
        return self._finished(done)

    def frames(self, event: strata.Event) -> bytes:
        made = [each for change in self._follow(event) for each in self._item_events(change)]
        if isinstance(event, strata.Started):
            made += [self._news("created"), self._news("in_progress")]
        elif isinstance(event, strata.Done):
            response = self._finished(event)
            made.append({"type": f"response.{response['status']}", "response": response})
        return self._numbered(*made)

    def failed(self, failure: Failure) -> bytes:
        code = "server_error" if failure.status >= 500 else "invalid_prompt"  # Codex tries the first again
        error = {"code": code, "message": failure.message}
        return self._numbered({"type": "response.failed", "response": self._response("failed", error=error)})

    def keep_alive(self) -> bytes:
        """Writes an event rather than a comment, which Codex's idle timer would not notice."""
        return self._numbered(self._news("in_progress"))

    def _follow(self, event: strata.Event) -> list[Change]:
        changes = self._blocks.follow(event)
        if changes and isinstance(event, strata.Done) and event.finish_reason == "length":
            self._cut = changes[-1].block
        return changes

    def _numbered(self, *events: Json) -> bytes:
        numbered = [event | {"sequence_number": self._sent + i} for i, event in enumerate(events)]
        self._sent += len(events)
        return b"".join(map(named_frame, numbered))

    def _news(self, name: str) -> Json:
        return {"type": f"response.{name}", "response": self._response("in_progress")}

    def _response(self, status: str, **more: object) -> Json:
        output = [self._item(block) for block in self._blocks.closed]
        unset = {"error": None, "incomplete_details": None, "usage": None}
        return {**self._head, "status": status, "output": output, **unset, **more}

    def _finished(self, done: strata.Done) -> Json:
        if self._keep:
            self._keep(f"resp_{self._id}", [self._item(block) for block in self._blocks.closed])
        usage = {
            "input_tokens": done.prompt_tokens,
            "input_tokens_details": {"cached_tokens": done.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": done.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": done.reasoning_tokens},
            "total_tokens": done.prompt_tokens + done.completion_tokens,
        }
        if done.finish_reason == "length" and done.completion_tokens:  # a prewarm has none, and is complete
            return self._response(
                "incomplete", usage=usage, incomplete_details={"reason": "max_output_tokens"}
            )
        return self._response("completed", usage=usage)

    def _item_id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self._id}_{block.index}"

    def _item(self, block: Block, *, empty: bool = False) -> Json:
        status = "in_progress" if empty else "incomplete" if block is self._cut else "completed"
        item: Json = {"id": self._item_id(block), "status": status}
        if block.kind == "call":
            namespace, name, custom = self._origins[block.name]
            item |= {"call_id": block.call_id, "name": name} | ({"namespace": namespace} if namespace else {})
            if custom:
                return item | {
                    "type": "custom_tool_call",
                    "input": "" if empty else custom_input(block.text),
                }
            return item | {"type": "function_call", "arguments": "" if empty else block.text}
        item["content"] = [] if empty else [_part(block, block.text)]
        if block.kind == "text":
            return item | {"type": "message", "role": "assistant"}
        sealed = seal(block.text) if self._seals and not empty else None
        return item | {"type": "reasoning", "summary": [], "encrypted_content": sealed}

    def _item_events(self, change: Change) -> Iterator[Json]:
        what, block, _ = change
        where = {"output_index": block.index}
        if what == "opened":
            yield {"type": "response.output_item.added", **where, "item": self._item(block, empty=True)}
        for name, fields in self._call_events(change) if block.kind == "call" else _part_events(change):
            yield {"type": f"response.{name}", "item_id": self._item_id(block), **where, **fields}
        if what == "closed":
            yield {"type": "response.output_item.done", **where, "item": self._item(block)}

    def _call_events(self, change: Change) -> Iterator[tuple[str, Json]]:
        what, block, text = change
        origin = self._origins[block.name]
        if origin.custom and what == "closed":  # its input is inside the JSON, so it comes in one piece
            yield "custom_tool_call_input.delta", {"delta": (text := custom_input(block.text))}
            yield "custom_tool_call_input.done", {"input": text}
        elif what == "closed":
            yield "function_call_arguments.done", {"name": origin.name, "arguments": block.text}
        elif what == "grew" and not origin.custom:
            yield "function_call_arguments.delta", {"delta": text}


def _part_events(change: Change) -> Iterator[tuple[str, Json]]:
    what, block, text = change
    first: Json = {"content_index": 0}
    name, more = (
        ("output_text", first | {"logprobs": []}) if block.kind == "text" else ("reasoning_text", first)
    )
    if what == "opened":
        yield "content_part.added", first | {"part": _part(block, "")}
    elif what == "grew":
        yield f"{name}.delta", more | {"delta": text}
    else:
        yield f"{name}.done", more | {"text": block.text}
        yield "content_part.done", first | {"part": _part(block, block.text)}


def _part(block: Block, text: str) -> Json:
    if block.kind == "text":
        return {"type": "output_text", "text": text, "annotations": []}
    return {"type": "reasoning_text", "text": text}
