"""Talks to a running server, for `strata chat --server` and `strata launch`."""

import base64
import json
from collections.abc import AsyncGenerator, AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

import httpx

import strata

_CONNECT_SECONDS = 10.0
_SILENCE_SECONDS = 1900.0  # longer than a server lets a request wait for another model

Messages = Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class Piece:
    """A piece of a reply."""

    text: str = ""
    is_thinking: bool = False
    is_cut: bool = False  # the reply has ended at a limit


class RemoteModel:
    """The model of a running server. `connect` makes one."""

    def __init__(self, client: httpx.AsyncClient, description: Mapping[str, Any]) -> None:
        self._client = client
        self.name: str = description["id"]
        self.max_context: int = description["meta"]["n_ctx"]
        self.vision = "image" in description["architecture"]["input_modalities"]

    async def count_tokens(self, messages: Messages, options: strata.Chat) -> int:
        return int(
            (await _ask(self._client, "POST", "apply-template", self._body(messages, options)))["n_tokens"]
        )

    async def reply(self, messages: Messages, options: strata.Chat) -> AsyncGenerator[Piece, None]:
        """Yields an empty piece once the request has been taken, and then the reply."""
        body = self._body(messages, options) | {"stream": True}
        async with _exchange(self._client, "POST", "v1/chat/completions", body) as response:
            yield Piece()
            async for line in _lines(response):
                if line == b"data: [DONE]":
                    return
                chunk = json.loads(line.removeprefix(b"data: ")) if line.startswith(b"data: ") else {}
                if "error" in chunk:
                    raise strata.DeviceError(chunk["error"]["message"])
                for choice in chunk.get("choices", ()):
                    yield Piece(choice["delta"].get("reasoning_content") or "", is_thinking=True)
                    yield Piece(
                        choice["delta"].get("content") or "", is_cut=choice["finish_reason"] == "length"
                    )
        raise strata.DeviceError("the server hung up before the reply ended; send the message again")

    def _body(self, messages: Messages, options: strata.Chat) -> dict[str, Any]:
        return {"model": self.name, "messages": [_as_sent(message) for message in messages], **options}


@asynccontextmanager
async def connect(url: str, key: str | None, model: str | None) -> AsyncIterator[RemoteModel]:
    """Gives the server's model, after it has loaded `model` if that is given."""
    headers = {"authorization": f"Bearer {key}"} if key else {}
    timeout = httpx.Timeout(_SILENCE_SECONDS, connect=_CONNECT_SECONDS)
    # No proxy is to see the key or the conversation.
    async with httpx.AsyncClient(base_url=url, headers=headers, timeout=timeout, trust_env=False) as client:
        try:
            name = model or (await _ask(client, "GET", "v1/models"))["data"][0]["id"]
            remote = RemoteModel(
                client, (await _ask(client, "POST", "models/load", {"model": name}))["model"]
            )
        except (LookupError, TypeError, ValueError):
            raise strata.OptionError(
                f"what answers at {url} is not Strata; give its address as --url"
            ) from None
        yield remote


async def _ask(client: httpx.AsyncClient, method: str, path: str, body: object = None) -> Any:
    async with _exchange(client, method, path, body) as response:
        return json.loads(await response.aread())


@asynccontextmanager
async def _exchange(
    client: httpx.AsyncClient, method: str, path: str, body: object
) -> AsyncIterator[httpx.Response]:
    """Gives a successful response, and raises Strata's own errors for all else."""
    try:
        async with client.stream(method, path, json=body) as response:
            if not response.is_success:
                await response.aread()
                raise _refusal(response)
            yield response
    except httpx.ConnectError:
        raise strata.DeviceError(
            f"no server answers at {client.base_url}; start strata-serve, or give --url"
        ) from None
    except httpx.HTTPError as error:
        raise strata.DeviceError(
            f"lost the server at {client.base_url} ({type(error).__name__}); try again"
        ) from None


def _refusal(response: httpx.Response) -> strata.StrataError:
    if response.status_code == 401:
        return strata.OptionError("the server's API key is missing or wrong; set STRATA_API_KEY")
    try:
        message = str(response.json()["error"]["message"])
    except (LookupError, TypeError, ValueError):
        message = f"{response.url} answered HTTP {response.status_code}; check that it is Strata's address"
    return (strata.RequestError if response.status_code < 500 else strata.DeviceError)(message)


async def _lines(response: httpx.Response) -> AsyncIterator[bytes]:
    """Splits at newlines alone. httpx would also split at separators that a reply's JSON may hold."""
    rest = b""
    async for data in response.aiter_bytes():
        *lines, rest = (rest + data).split(b"\n")
        for line in lines:
            yield line


def _as_sent(message: Mapping[str, Any]) -> Mapping[str, Any]:
    """Writes the images of one of the library's messages as OpenAI's protocol has them."""
    if isinstance(message["content"], str):
        return message
    parts = [
        {
            "type": "image_url",
            "image_url": {"url": f"data:image/png;base64,{base64.b64encode(part['image']).decode()}"},
        }
        if part["type"] == "image"
        else part
        for part in message["content"]
    ]
    return {**message, "content": parts}
