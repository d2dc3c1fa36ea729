"""Decides which requests are let in, by their API key, Host and Origin. No I/O.

Without a key, the danger is a web page in the user's own browser: it can post to a local port, and
can read the answer by pointing its own name at that address. Hence the checks of Origin and Host.
"""

import hashlib
import hmac
import ipaddress
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from strata.server.http.failures import Failure

OWNER = "strata.owner"  # where a request's scope has its `Access.owner`

_HOST = re.compile(r"(?:\[(?P<address>[0-9a-f:.]+)\]|(?P<name>[0-9a-z_.-]+))(?::[0-9]{0,5})?")

_NO_KEY = Failure(
    401,
    "invalid_api_key",
    "the API key is missing or wrong; send it as `Authorization: Bearer KEY` or `x-api-key: KEY`",
    {"www-authenticate": "Bearer"},
)
_OTHER_HOST = Failure(
    403, "host_not_allowed", "the server does not go by this Host; start it with --allowed-host NAME"
)
_OTHER_ORIGIN = Failure(
    403, "origin_not_allowed", "pages of this Origin may not use the server; start it with --cors-origin URL"
)
_NOT_JSON = Failure(415, "unsupported_media_type", "a web page must send Content-Type: application/json")


def routed_path(path: str) -> str:
    """Returns a path without trailing slashes, and with one /v1 where a base address gives two or none."""
    generating = "(?=/(?:chat/completions|completions|responses|messages(?:/count_tokens)?)$)"
    return re.sub(rf"^(?:/v1)+(?=/)|^{generating}", "/v1", path.rstrip("/")) or "/"


def is_shared(path: str) -> bool:
    """Says whether CORS may open a path to other pages."""
    return path.startswith("/v1/")


@dataclass(frozen=True, kw_only=True)
class Access:
    """The API keys, host names and origins that a server accepts."""

    keys: tuple[str, ...] = field(default=(), repr=False)
    allowed_hosts: tuple[str, ...] = ()  # the user's, in lower case
    own_names: tuple[str, ...] = ()  # those that follow from the address listened on, likewise
    cors_origins: tuple[str, ...] = ()

    def refusal(self, method: str, path: str, headers: Mapping[str, str]) -> Failure | None:
        """Returns why a request is refused, or None if it is let in.

        `path` is a routed one, and the headers' names are in lower case.
        """
        if (self.allowed_hosts or not self.keys) and not self._goes_by(headers.get("host", "")):
            return _OTHER_HOST
        if self.keys:
            return None if _is_keyless(path) or self.owner(headers) else _NO_KEY
        if method in ("GET", "HEAD") or "origin" not in headers:
            return None
        if not self._trusts(headers["origin"].lower(), headers.get("host", "").lower(), path):
            return _OTHER_ORIGIN
        is_json = headers.get("content-type", "").partition(";")[0].strip().lower() == "application/json"
        return None if is_json else _NOT_JSON

    def owner(self, headers: Mapping[str, str]) -> str:
        """Returns a name for the valid API key that a request has, or nothing if it has none."""
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offers = [token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
        # Digests hide a key's length, and the search does not stop at a match.
        digests = [_digest(offer.strip()) for offer in offers]
        valid = [each for each in digests for key in self.keys if hmac.compare_digest(_digest(key), each)]
        return valid[0].hex() if valid else ""

    def _goes_by(self, host: str) -> bool:
        if not host:  # a proxy's health check; no browser leaves it out
            return True
        if not (match := _HOST.fullmatch(host.lower())):
            return False
        name = match["address"] or match["name"].removesuffix(".")
        return name in ("localhost", *self.own_names, *self.allowed_hosts) or _is_address(name)

    def _trusts(self, origin: str, host: str, path: str) -> bool:
        if origin in (f"http://{host}", f"https://{host}"):
            return True
        return is_shared(path) and origin != "null" and not {origin, "*"}.isdisjoint(self.cors_origins)


def _is_keyless(path: str) -> bool:
    return path in ("/", "/health", "/api/health") or path.startswith("/static/")


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()
