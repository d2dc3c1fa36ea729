"""Turns the content of a message or of a tool's result into text and images, in any protocol. No I/O.

Parts are read as plain JSON, since clients mix the protocols' shapes. No path or URL is ever opened.
"""

import base64
import re
import secrets
from collections.abc import Iterator
from typing import Any

import msgspec

import strata
from strata.server.protocols.fields import Json

# A refusal would come back with every later turn, since clients keep the part in their history.
LEFT_OUT = "[Media or a document was left out here: this model cannot read it.]"
NOT_INLINE = "[An image was left out here: it was not sent as base64, and no address or id is opened.]"

_TEXT_TYPES = ("text", "input_text", "output_text", "summary_text", "reasoning_text")
_IMAGE_TYPES = ("image", "image_url", "input_image", "computer_screenshot")
_MEDIA_TYPES = (
    *_IMAGE_TYPES,
    "audio",
    "audio_url",
    "input_audio",
    "video",
    "video_url",
    "input_video",
    "base64",
)
_MEDIA_KEYS = ("source", "data", "file_id", *_MEDIA_TYPES)  # that hold a medium, or its address
_CIPHERTEXT_KEYS = ("encrypted_content", "encrypted_index", "encrypted_stdout")


class PartReader:
    """Reads the parts of one request, and counts those that it had to leave out.

    In the texts that it returns, an image is a number that no client can know. `content` puts it back.
    """

    def __init__(self) -> None:
        self.left_out = 0
        self._images: list[bytes] = []
        self._mark = str(10**24 + secrets.randbelow(10**24))
        self._marked = re.compile(rf"\n?{self._mark}([0-9]{{7}})\n?")  # with the line breaks between parts

    def content(self, text: str) -> str | list[Json]:
        """Returns a text of ours as the library takes it: if it has images, as a list of parts."""
        if self._mark not in text:
            return text
        return [
            {"type": "image", "image": self._images[int(piece)]}
            if at % 2
            else {"type": "text", "text": piece}
            for at, piece in enumerate(self._marked.split(text))
            if piece
        ]

    def without_images(self, text: str) -> str:
        """Returns a text of ours for a place that can hold no image, such as thinking."""
        return self._marked.sub(lambda _: f"\n{self._leave_out()}\n", text) if self._mark in text else text

    def text(self, content: object, place: str) -> str:
        """The text of a string, a part or a list of parts. `place` names it in a refusal."""
        return "\n".join(self.part_text(part, where) for part, where in parts_of(content, place))

    def part_text(self, part: Json, place: str) -> str:
        """Returns the text of one part, or a note if it has none that the model can read."""
        text = self._known_part(part, place)
        if text is not None:
            return text
        return part["text"] if isinstance(part.get("text"), str) else self._leave_out()

    def result_text(self, result: object, place: str) -> str:
        """Returns the text of a tool's result, which may be any JSON value and is then shown as JSON."""
        if result is None or isinstance(result, str):
            return result or ""
        items = result if isinstance(result, list) else [result]
        texts = [self._result_part(item, f"{place}[{i}]") for i, item in enumerate(items)]
        if items and all(text is None for text in texts):
            return self._json(result)
        pairs = zip(items, texts, strict=True)
        return "\n".join(self._json(item) if text is None else text for item, text in pairs)

    def readable(self, value: Any) -> Any:
        """A copy of a JSON value without the media and the ciphertext in it, which would fill the context."""
        if isinstance(value, list):
            return [self.readable(item) for item in value]
        if not isinstance(value, dict):
            return value
        if _is_media(value):
            return self._leave_out()
        return {key: self.readable(item) for key, item in value.items() if key not in _CIPHERTEXT_KEYS}

    def _result_part(self, item: object, place: str) -> str | None:
        """Returns the text of one item of a result.

        None for an item that is the tool's own data, and only happens to look like a part.
        """
        if not isinstance(item, dict):
            return None
        try:
            return self._known_part(item, place)
        except strata.RequestError:
            return None

    def _known_part(self, part: Json, place: str) -> str | None:
        kind = part.get("type")
        if kind in _TEXT_TYPES:
            if "text" not in part:
                raise strata.RequestError(f"`{place}.text` is missing")
            return string_field(part, "text", place)
        if kind == "refusal":
            return string_field(part, "refusal", place)
        if kind == "compaction":  # Anthropic's summary of the turns that it replaces
            return string_field(part, "content", place)
        if kind == "tool_reference":
            return f"The tool {string_field(part, 'tool_name', place)} can be called."
        if kind == "search_result" and "content" in part:
            text = self.text(part["content"], f"{place}.content")
            return _framed("search_result", text, title=part.get("title"), source=part.get("source"))
        if kind == "document" and isinstance(part.get("source"), dict):
            return self._document(part, place)
        if kind == "input_file":
            return self._file(part)
        if kind == "file" and isinstance(part.get("file"), dict):
            return self._file(part["file"])
        if not _is_media(part):
            return None
        return self._image(part) if kind in _IMAGE_TYPES else self._leave_out()

    def _image(self, part: Json) -> str:
        """Returns the mark of an image that is inline. Its media type is ignored, since it is often wrong."""
        source = next((part[key] for key in ("image_url", "image", "source") if part.get(key)), part)
        if isinstance(source, dict):
            data = source.get("url") or source.get("data")
            data = _from_base64(data, bare=not source.get("url"))
        else:
            data = _from_base64(source, bare="image" in part)
        if data is None:
            return self._leave_out(NOT_INLINE)
        self._images.append(data)
        return f"{self._mark}{len(self._images) - 1:07}"

    def _document(self, part: Json, place: str) -> str:
        source, text = part["source"], None
        if source.get("type") == "text":
            text = string_field(source, "data", f"{place}.source")
        elif source.get("type") == "content":
            text = self.text(source.get("content"), f"{place}.source.content")
        elif source.get("type") == "base64":
            text = _file_text(source.get("data"))
        if text is None:
            text = self._leave_out()
            if not (part.get("title") or part.get("context")):
                return text
        return _framed("document", text, title=part.get("title"), context=part.get("context"))

    def _file(self, file: Json) -> str:
        text = _file_text(file.get("file_data"))
        return self._leave_out() if text is None else _framed("document", text, title=file.get("filename"))

    def _json(self, value: object) -> str:
        return msgspec.json.encode(self.readable(value)).decode()

    def _leave_out(self, note: str = LEFT_OUT) -> str:
        self.left_out += 1
        return note


def parts_of(content: object, place: str) -> Iterator[tuple[Json, str]]:
    """The parts of a message's content, each with its place in the request."""
    if isinstance(content, list):
        for i, item in enumerate(content):
            where = f"{place}[{i}]"
            yield _part(item, where), where
    elif content is not None:
        yield _part(content, place), place


def string_field(part: Json, name: str, place: str) -> str:
    """The field's text, which is empty if the field is absent or null."""
    value = part.get(name)
    if value is not None and not isinstance(value, str):
        raise strata.RequestError(f"`{place}.{name}` must be a string")
    return value or ""


def _part(item: object, place: str) -> Json:
    if isinstance(item, str):
        return {"type": "text", "text": item}
    if isinstance(item, dict) and isinstance(item.get("type"), str):
        return item
    raise strata.RequestError(f"`{place}` must be a string, or a part that has a `type`")


def _is_media(part: Json) -> bool:
    """Says whether a part holds an image or audio.

    A tool's own data may have a `type` of "image" too, but then it has nothing to show.
    """
    if "blob" in part and "uri" in part:  # a binary resource of MCP
        return True
    return part.get("type") in _MEDIA_TYPES and any(key in part for key in _MEDIA_KEYS)


def _from_base64(data: object, *, bare: bool) -> bytes | None:
    """The bytes of a data URL in base64, or if that may be `bare`, of base64 alone."""
    if not isinstance(data, str):
        return None
    if data.startswith("data:"):
        _, is_base64, data = data.partition(";base64,")
        if not is_base64:
            return None
    elif not bare or "://" in data:
        return None
    try:
        return base64.b64decode(f"{data}==", altchars=b"-_")  # in either alphabet, with or without padding
    except ValueError:
        return None


def _file_text(data: object) -> str | None:
    """The text of a file that was sent as base64, bare or in a data URL, if it is UTF-8 text."""
    if (stored := _from_base64(data, bare=True)) is None:
        return None
    try:
        text = stored.decode("utf-8-sig")
    except ValueError:
        return None
    is_binary = "\0" in text or text.startswith("%PDF-")  # a small PDF can be all ASCII
    return None if is_binary else text


def _framed(tag: str, text: str, **labels: object) -> str:
    """Sets a document apart from the words around it."""
    lines = [f"{name}: {value}" for name, value in labels.items() if value]
    return "\n".join([f"<{tag}>", *lines, text, f"</{tag}>"])
