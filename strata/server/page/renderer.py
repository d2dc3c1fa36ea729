"""Has Markdown parsed in a child process, where a slow pattern holds up no stream and can be ended."""

import asyncio
import socket

import anyio
import msgspec
from starlette.exceptions import HTTPException

from strata._deadlines import move_on_after
from strata.linux.child import Child

MAX_CHARACTERS = 1_000_000  # of one request
SECONDS = 10.0  # that it may wait, and then that it may take

_MODULE = "strata.server.page.markdown"
_MOST_WAITING = 32
_EXIT_SECONDS = 2.0


class Renderer:
    """Owns the child, which starts when it is first needed, until `close`."""

    def __init__(self) -> None:
        self._child: Child | None = None
        self._turn = anyio.Lock()

    async def documents(self, texts: list[str]) -> bytes:
        """Returns the JSON of each text's `markdown.document`. Raises HTTPException."""
        if sum(map(len, texts)) + len(texts) > MAX_CHARACTERS:
            raise HTTPException(413, f"the texts have over {MAX_CHARACTERS:,} characters; send fewer")
        if self._turn.statistics().tasks_waiting < _MOST_WAITING:
            with move_on_after(2 * SECONDS):
                async with self._turn:
                    try:
                        with move_on_after(SECONDS):
                            return await self._ask(msgspec.json.encode(texts))
                    except OSError:
                        pass
                    except BaseException:  # cancelled, so the next request would get this one's answer
                        self.close()
                        raise
                    self.close()
        raise HTTPException(503, "the Markdown could not be parsed in time; show it as text")

    async def _ask(self, question: bytes) -> bytes:
        self._child = self._child or Child(_MODULE)
        link: socket.socket = self._child.socket
        link.setblocking(False)
        loop, answer = asyncio.get_running_loop(), bytearray()
        await loop.sock_sendall(link, question + b"\n")
        while not answer.endswith(b"\n"):
            if not (data := await loop.sock_recv(link, 1 << 16)):
                raise ConnectionResetError
            answer += data
        return bytes(answer)

    def close(self) -> None:
        if child := self._child:
            self._child = None
            child.kill()
            child.wait(_EXIT_SECONDS)
            child.close()
