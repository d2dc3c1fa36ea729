"""Opens the port, and runs the server behind it."""

import errno
import ipaddress
import logging
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from dataclasses import replace

from strata import OptionError
from strata.server.app import create_app
from strata.server.http.access import Access
from strata.server.http.connection import Patience
from strata.server.http.connections import Connections, connection_limit
from strata.server.service import Service

_log = logging.getLogger(__name__)

_BACKLOG = 4096  # clients that the kernel queues for us


@asynccontextmanager
async def listening(
    service: Service,
    host: str,
    port: int,
    access: Access | None = None,
    *,
    limit: int | None = None,
    patience: Patience | None = None,
) -> AsyncIterator[str]:
    """Answers HTTP requests for the length of the block, and gives the URL. Port 0 picks a free one.

    `limit` is the number of connections, which by default follows from `ulimit -n`.
    """
    listener = _bind(host, port)
    address, port, *_ = listener.getsockname()
    url = f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
    access, names = access or Access(), [host]
    if not ipaddress.ip_address(address).is_loopback:
        names += [socket.gethostname(), "host.docker.internal"]
        if not access.keys:
            _log.warning(
                "%s has no API key: anyone who can reach it can use the model; set STRATA_API_KEY", url
            )
    if "*" in access.cors_origins and not access.keys:
        _log.warning("with --cors-origin '*' and no API key, any web page can use the model")
    access = replace(access, own_names=tuple(name.lower().removesuffix(".") for name in names))

    app = create_app(service, access)
    connections = Connections(listener, app, limit or connection_limit(), patience or Patience())
    with closing(service.renderer):
        async with connections.serving():
            yield url


def _bind(host: str, port: int) -> socket.socket:
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, _, _, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        return socket.create_server(address, family=family, backlog=_BACKLOG)
    except (socket.gaierror, UnicodeError):
        raise OptionError(f"cannot resolve {host!r}; give --host an address of this machine") from None
    except OSError as error:
        reasons = {
            errno.EADDRINUSE: "the port is in use; stop its owner or choose another --port",
            errno.EACCES: "permission denied; choose a --port above 1023",
            errno.EADDRNOTAVAIL: "this machine has no such address; choose another --host",
        }
        reason = reasons.get(error.errno or 0, error.strerror)
        raise OptionError(f"cannot listen on {host} port {port}: {reason}") from None
