"""The start of a conversation's file, and the choices that are made from it alone. No I/O.

A file is `MAGIC`; the format's version, the header's length and its CRC-32, as little-endian uint32; the
header in msgpack; and then its parts: each page in order, and each checkpoint. A part has each stage's bytes
in turn.
"""

import struct
import zlib
from functools import cached_property

import msgspec

from strata.engine.scheduling.prefix_cache import pages_for
from strata.engine.scheduling.prompt import MediaItem, Tokens

MAGIC = b"STRATAKV"
VERSION = 1
PREFIX = struct.Struct("<8s3I")
MAX_HEADER_BYTES = 80 << 20  # for the tokens of the longest context, and their pages' checksums
CHECKSUM = struct.Struct("<I")


class DamagedError(Exception):
    """A file is cut short, or is not what was written."""


class Header(msgspec.Struct, frozen=True, dict=True):
    """What a file holds, and for whom."""

    model: bytes  # the fingerprint of the model's files
    layout: str  # as in `Ready`
    scope: bytes  # the digest of the API key and the cache salt
    ids: bytes  # uint32
    media: tuple[MediaItem, ...]
    replaced_at: int  # as in `CacheEntry`
    checkpoints: list[int]  # their positions, rising; none for a model with attention alone
    checksums: bytes  # the CRC-32 of each part

    @cached_property
    def tokens(self) -> Tokens:
        return Tokens(memoryview(self.ids).cast("I"), self.media)

    @property
    def pages(self) -> int:
        return pages_for(len(self.tokens))

    def checksum(self, part: int) -> int:
        return int(CHECKSUM.unpack_from(self.checksums, part * CHECKSUM.size)[0])

    def reusable(self, prompt: Tokens, most: int) -> int:
        """Returns how many of a prompt's tokens it can restore, up to `most`."""
        length = min(self.tokens.shared(prompt), most)
        return max((at for at in self.checkpoints if at <= length), default=0) if self.checkpoints else length

    def contains(self, other: "Header") -> bool:
        """Says whether another of the same scope would add nothing to it."""
        is_prefix = self.tokens.shared(other.tokens) == len(other.tokens)
        return is_prefix and set(other.checkpoints) <= set(self.checkpoints)

    def is_replaced_by(self, other: "Header") -> bool:
        """Says whether another of the same scope is a later turn of its conversation."""
        return self.tokens.shared(other.tokens) >= min(self.replaced_at, len(self.tokens))


def encode(header: Header) -> bytes:
    """Returns all that precedes a file's parts. Its length does not depend on the checksums' values."""
    body = msgspec.msgpack.encode(header)
    return PREFIX.pack(MAGIC, VERSION, len(body), zlib.crc32(body)) + body


def body_length(prefix: bytes) -> int | None:
    """Returns the length of the header after a prefix, or None if another release has written the file."""
    if len(prefix) < PREFIX.size or not prefix.startswith(MAGIC):
        raise DamagedError
    _, version, length, _ = PREFIX.unpack(prefix)
    if version != VERSION:
        return None
    if length > MAX_HEADER_BYTES:
        raise DamagedError
    return int(length)


def decode(prefix: bytes, body: bytes) -> Header:
    """Returns a header, or raises DamagedError."""
    if zlib.crc32(body) != PREFIX.unpack(prefix)[3]:
        raise DamagedError
    try:
        header = msgspec.msgpack.decode(body, type=Header)
    except msgspec.DecodeError:
        raise DamagedError from None
    if len(header.ids) % 4 or len(header.checksums) != CHECKSUM.size * (
        header.pages + len(header.checkpoints)
    ):
        raise DamagedError
    return header
