"""Events: signalled by a barrier, awaited by a list or polled by the host."""

import ctypes

from strata.ze import bindings as ze
from strata.ze.adapter import Adapter
from strata.ze.api import Api, new


class Event:
    def __init__(self, api: Api, handle: int) -> None:
        self._api = api
        self.handle = handle

    def signalled(self) -> bool:
        """Once true, the host may read whatever was written before the signal."""
        return bool(self._api.zeEventQueryStatus(self.handle))

    def reset(self) -> None:
        """Needed before each reuse, and allowed only once every list that waits for it has passed."""
        self._api.zeEventHostReset(self.handle)


class EventPool:
    def __init__(self, adapter: Adapter, context: int, count: int) -> None:
        self._api = api = adapter.api
        pool = new(ze.ze_event_pool_desc_t, flags=ze.ZE_EVENT_POOL_FLAG_HOST_VISIBLE, count=count)
        self._handle = api.create(api.zeEventPoolCreate, context, pool, 1, ctypes.c_void_p(adapter.handle))
        self.events = []
        for index in range(count):
            desc = new(
                ze.ze_event_desc_t,
                index=index,
                signal=ze.ZE_EVENT_SCOPE_FLAG_HOST,
                wait=ze.ZE_EVENT_SCOPE_FLAG_DEVICE,
            )
            self.events.append(Event(api, api.create(api.zeEventCreate, self._handle, desc)))

    def destroy(self) -> None:
        for event in self.events:
            self._api.zeEventDestroy(event.handle)
        self._api.zeEventPoolDestroy(self._handle)
