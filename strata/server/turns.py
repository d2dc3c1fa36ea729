"""Decides which requests may use the loaded model, and when another takes its place. No I/O."""

from collections.abc import Hashable
from enum import Enum
from typing import Generic, TypeVar

_Ticket = TypeVar("_Ticket", bound=Hashable)


class Special(Enum):
    """What a request may want, other than a model by its name."""

    ANY = "whichever model is loaded"
    NONE = "that no model is loaded"


Wish = str | Special


class Turns(Generic[_Ticket]):
    """Requests that use the loaded model, and those that wait.

    Once one waits for another model, later ones wait behind it, so that none starves. A model that has just
    been loaded takes all that wait for it, so that clients of two models do not switch for every request.
    """

    def __init__(self, first: str) -> None:
        self.loaded: str | None = None
        self._is_switching = True
        self.usual = first  # the latest that did load, which is loaded again for a request that takes any
        self.users: set[_Ticket] = set()
        self.waiting: dict[_Ticket, Wish] = {}  # in order of arrival

    def arrive(self, ticket: _Ticket, wish: Wish) -> list[_Ticket]:
        """Adds a request. Like the next two methods, it returns those that may now go on."""
        self.waiting[ticket] = wish
        return self._admit_in_order()

    def leave(self, ticket: _Ticket) -> list[_Ticket]:
        """Removes a request, whether it has ended or has given up waiting."""
        self.users.discard(ticket)
        self.waiting.pop(ticket, None)
        return self._admit_in_order()

    def switched(self, loaded: str | None) -> list[_Ticket]:
        """Notes that a model has been loaded, or that none is."""
        self.loaded, self.usual, self._is_switching = loaded, loaded or self.usual, False
        return self._admit([ticket for ticket, wish in self.waiting.items() if self._suits(wish)])

    def begin_switch(self) -> Wish | None:
        """Returns the model to load now, or `Special.NONE` to unload, or None to leave things as they are.

        Unless that is None, all requests wait until `switched`.
        """
        if self.users or not self.waiting:
            return None
        self.loaded, self._is_switching = None, True
        wish = next(iter(self.waiting.values()))
        return self.usual if wish is Special.ANY else wish

    def failed(self, name: str) -> list[_Ticket]:
        """Notes that a model did not load, and returns the requests that are refused for it."""
        wishes = (name, Special.ANY) if name == self.usual else (name,)
        refused = [ticket for ticket, wish in self.waiting.items() if wish in wishes]
        for ticket in refused:
            del self.waiting[ticket]
        return refused

    def _suits(self, wish: Wish) -> bool:
        if self._is_switching:
            return False
        return wish is Special.NONE if self.loaded is None else wish in (self.loaded, Special.ANY)

    def _admit_in_order(self) -> list[_Ticket]:
        admitted = []
        for ticket, wish in self.waiting.items():
            if not self._suits(wish):
                break
            admitted.append(ticket)
        return self._admit(admitted)

    def _admit(self, tickets: list[_Ticket]) -> list[_Ticket]:
        for ticket in tickets:
            if self.waiting.pop(ticket) is not Special.NONE:
                self.users.add(ticket)
        return tickets
