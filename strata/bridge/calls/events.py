"""Event pools and events."""

import dataclasses

from strata.bridge import backend
from strata.bridge.backend import ZeError
from strata.bridge.calls.state import Context, DeviceObject, Handle, Pointer, State, checked
from strata.ze import bindings as ze


@dataclasses.dataclass
class EventPool:
    context: Context
    host_visible: bool
    free: set[int]  # indices


@dataclasses.dataclass
class Event:
    pool: EventPool
    index: int
    inner: backend.Event


class EventCalls:
    def __init__(self, state: State) -> None:
        self._state = state

    def zeEventPoolCreate(
        self, context: Handle, desc: Pointer, device_count: int, devices: Pointer, out: Pointer
    ) -> None:
        for index in range(device_count):
            self._state.get(devices[index], DeviceObject)
        struct = checked(desc)
        if not struct.count:
            raise ZeError("an event pool cannot be empty", ze.ZE_RESULT_ERROR_INVALID_SIZE)
        host_visible = bool(struct.flags & ze.ZE_EVENT_POOL_FLAG_HOST_VISIBLE)
        pool = EventPool(self._state.get(context, Context), host_visible, set(range(struct.count)))
        out[0] = self._state.add(pool, context)

    def zeEventPoolDestroy(self, pool: Handle) -> None:
        self._state.get_childless(pool, EventPool)
        self._state.remove(pool)

    def zeEventCreate(self, handle: Handle, desc: Pointer, out: Pointer) -> None:
        pool = self._state.get(handle, EventPool)
        struct = checked(desc)
        if struct.index not in pool.free:
            raise ZeError(f"event index {struct.index} is taken or outside its pool")
        event = Event(pool, struct.index, self._state.backend.new_event(struct.signal))
        pool.free.remove(struct.index)
        out[0] = self._state.add(event, handle)

    def zeEventDestroy(self, handle: Handle) -> None:
        event = self._state.get(handle, Event)
        event.inner.close()
        event.pool.free.add(event.index)
        self._state.remove(handle)

    def zeEventQueryStatus(self, event: Handle) -> int:
        return ze.ZE_RESULT_SUCCESS if self._on_host(event).signalled() else ze.ZE_RESULT_NOT_READY

    def zeEventHostReset(self, event: Handle) -> None:
        self._on_host(event).reset()

    def _on_host(self, handle: Handle) -> backend.Event:
        event = self._state.get(handle, Event)
        if not event.pool.host_visible:
            raise ZeError("the host uses an event whose pool is not HOST_VISIBLE")
        return event.inner
