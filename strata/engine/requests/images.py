"""Checks the images of a chat's messages, and gives each its tokens in the prompt."""

import hashlib
import logging
import secrets
import threading
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from strata._errors import BusyError, ModelError, RequestError
from strata.chat.tokenizer import Tokenizer
from strata.engine.scheduling.prompt import MediaItem, Prompt, PromptImage
from strata.images.decoding import UnusableImageError, count_pixels, decode
from strata.images.processors import ImageLayout, ImageProcessor

logger = logging.getLogger(__name__)

MAX_IMAGES = 2048  # of a request
MAX_REQUEST_PIXELS = 4 * 10**9  # of all of them, which bounds the time that decoding takes
_KEPT_VERDICTS = 4 * MAX_IMAGES
_SYSTEM_ROLES = ("system", "developer")

_Message = Mapping[str, Any]


class _Note(str):
    """What stands in the place of an image that cannot be used."""


class UsableImage(NamedTuple):
    """An image file that has been decoded once."""

    data: bytes
    digest: bytes  # of the file
    layout: ImageLayout


class ImageReader:
    """Reads the images of messages for a model, which has no `processor` if it reads only text.

    Clients send every image again with each turn, so what decoding has shown is remembered. It runs on
    threads.
    """

    def __init__(self, processor: ImageProcessor | None, tokenizer: Tokenizer) -> None:
        self._processor = processor
        self._tokenizer = tokenizer
        self._verdicts = OrderedDict[tuple[str, bytes], ImageLayout | str]()  # or why it has none
        self._lock = threading.Lock()
        self._decoding = threading.Lock()  # a large image takes half a gigabyte, so they take turns
        if processor and processor.placeholder not in tokenizer.controls:
            raise ModelError(
                f"the model has no token {processor.placeholder}, so it cannot use this mmproj file; "
                "use the one that was made for it"
            )

    def read(self, messages: Sequence[_Message], salt: str) -> tuple[list[_Message], list[UsableImage]]:
        """Returns messages whose parts are texts and the numbers of images, and those images.

        One that cannot be used becomes a note, since clients keep it in their history, and an error would end
        every later turn. Only requests of one `salt` profit from each other's work, which could be timed.
        """
        images: list[UsableImage] = []
        reasons: list[str] = []
        pixels = 0

        def read_part(part: Mapping[str, Any], role: str) -> str | int:
            nonlocal pixels
            if part["type"] == "text":
                return str(part["text"])
            try:
                if not self._processor:
                    raise UnusableImageError("this model reads only text")
                if role in _SYSTEM_ROLES:
                    raise UnusableImageError("a system message cannot have one")
                if len(images) + len(reasons) >= MAX_IMAGES or pixels > MAX_REQUEST_PIXELS:
                    raise UnusableImageError("the conversation has too many")
                pixels += count_pixels(data := bytes(part["image"]))
                images.append(self._usable(data, salt, self._processor))
            except UnusableImageError as error:
                reasons.append(str(error))
                return _Note(f"[An image was left out here: {error}.]")
            return len(images) - 1

        result = []
        for message in messages:
            if isinstance(content := message.get("content"), list | tuple):
                parts = _set_apart([read_part(part, message["role"]) for part in content])
                texts = [part for part in parts if isinstance(part, str)]
                message = {**message, "content": "".join(texts) if len(texts) == len(parts) else parts}
            result.append(message)
        if reasons:
            logger.warning("left out %d image(s) of a request, the last since %s", len(reasons), reasons[-1])
        return result, images

    def expanded(self, ids: list[int], images: Sequence[UsableImage], scope: str | None) -> Prompt:
        """Returns the prompt in which each placeholder of `ids` has become the tokens of the next image.

        Requests of one `scope` share an image's rows. Without one, nothing is shared.
        """
        if not (self._processor and images):
            return Prompt(ids)
        pad = self._tokenizer.controls[self._processor.placeholder]
        if ids.count(pad) != len(images):
            raise RequestError("the model's chat template loses or repeats an image; change it")
        salt = secrets.token_bytes() if scope is None else scope.encode(errors="surrogatepass")
        spelled = {
            layout: self._tokenizer.encode(layout.text, special=True, add_bos=False)
            for layout in {image.layout for image in images}
        }
        whole, media, shown, taken = [], [], [], 0
        for image in images:
            at, own = ids.index(pad, taken), spelled[image.layout]
            whole += ids[taken:at]
            cells = [cell for cell, token in enumerate(own, len(whole)) if token == pad]
            # What the model sees follows from the file, and from the size that the processor gives it.
            digest = hashlib.sha256(image.digest + repr(self._processor).encode()).digest()
            media.append(MediaItem(cells[0], cells[-1] + 1 - cells[0], digest))
            shown.append(
                PromptImage(image.data, hashlib.sha256(digest + salt).digest(), cells, image.layout.columns)
            )
            whole += own
            taken = at + 1
        return Prompt(whole + ids[taken:], tuple(media), tuple(shown))

    def _usable(self, data: bytes, salt: str, processor: ImageProcessor) -> UsableImage:
        """Raises UnusableImageError. A file that is cut short shows that only when it is decoded."""
        key = salt, hashlib.sha256(data).digest()
        with self._lock:
            verdict = self._verdicts.get(key)
        if verdict is None:
            try:
                with self._decoding:
                    verdict = processor.layout(*decode(data).size)
            except UnusableImageError as error:
                verdict = str(error)
            except MemoryError:
                raise BusyError("there is no memory to decode an image; try again shortly") from None
        with self._lock:
            self._verdicts[key] = verdict
            self._verdicts.move_to_end(key)
            if len(self._verdicts) > _KEPT_VERDICTS:
                self._verdicts.popitem(last=False)
        if isinstance(verdict, str):
            raise UnusableImageError(verdict)
        return UsableImage(data, key[1], verdict)


def _set_apart(parts: Sequence[str | int]) -> list[str | int]:
    """Puts a line break between each note and its neighbours."""
    result = list(parts[:1])
    for before, part in pairwise(parts):
        result += ["\n", part] if isinstance(before, _Note) or isinstance(part, _Note) else [part]
    return result
