"""Serves /tokenize and /detokenize, in llama.cpp's shapes."""

from functools import partial
from typing import Any

import anyio
import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

import strata
from strata.server.http.body import read_object
from strata.server.http.streams import json_response
from strata.server.protocols.fields import converted, encoded
from strata.server.service import Service

MAX_CHARACTERS = 2**21


class _TokenizeFields(msgspec.Struct):
    model: Any = None
    content: str = ""
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


class _DetokenizeFields(msgspec.Struct):
    model: Any = None
    tokens: list[int] = []


def routes(service: Service) -> list[Route]:
    turn = anyio.Lock()  # the work takes far more memory than the body does
    return [
        Route("/tokenize", partial(_tokenize, service, turn), methods=["POST"]),
        Route("/detokenize", partial(_detokenize, service, turn), methods=["POST"]),
    ]


async def _tokenize(service: Service, turn: anyio.Lock, request: Request) -> Response:
    text: _TokenizeFields = await read_object(request, partial(converted, kind=_TokenizeFields))
    if len(text.content) > MAX_CHARACTERS:
        raise HTTPException(413, f"`content` is over {MAX_CHARACTERS:,} characters; send it in parts")
    engine = await service.take_turn(request, text.model, generates=False)
    async with turn:
        ids = await engine.tokenize(text.content, special=text.parse_special, add_bos=text.add_special)
        tokens = await anyio.to_thread.run_sync(_with_pieces, engine, ids) if text.with_pieces else ids
        return json_response({"tokens": tokens})


async def _detokenize(service: Service, turn: anyio.Lock, request: Request) -> Response:
    ids: _DetokenizeFields = await read_object(request, partial(converted, kind=_DetokenizeFields))
    engine = await service.take_turn(request, ids.model, generates=False)
    if not engine.info.has_tokenizer:
        raise strata.RequestError("this model file has no tokenizer")
    async with turn:
        content = await anyio.to_thread.run_sync(partial(engine.detokenize, ids.tokens, special=True))
        return json_response({"content": content})


def _with_pieces(engine: strata.Engine, ids: list[int]) -> list[msgspec.Raw]:
    entries = {token: encoded({"id": token, "piece": _piece(engine, token)}) for token in set(ids)}
    return [entries[token] for token in ids]


def _piece(engine: strata.Engine, token: int) -> str | list[int]:
    spelling = engine.token_bytes(token)
    try:
        return spelling.decode() or engine.detokenize([token], special=True)
    except UnicodeDecodeError:  # part of a character
        return list(spelling)
