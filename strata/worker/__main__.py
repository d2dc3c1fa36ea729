"""`python -m strata.worker FD`: serves one engine over the socket FD, and ends with it."""

import contextlib
import logging
import os
import select
import socket
import sys
import threading
import traceback
from functools import cache, partial
from typing import NoReturn

import anyio
from msgspec.structs import replace

from strata._errors import DeviceError, OptionError, StrataError
from strata.bridge.machine import available_bytes, memory_bytes
from strata.bridge.select import open_device
from strata.models.registry import describe
from strata.models.settings import Settings
from strata.ops.kernels import target_of
from strata.weights.direct import DirectReader
from strata.weights.model_file import open_model
from strata.worker.channel import WorkerChannel
from strata.worker.choice import choose, memory_plan
from strata.worker.messages import Failed, Load, Note, Planned, Surveyed
from strata.worker.misses import cpu_is_faster, idle_residence
from strata.worker.plan import make_plan
from strata.worker.room import Ram, find_room, idle_limits, limits_in_force, own_bytes
from strata.worker.runner import Runner
from strata.worker.serving import Server

_log = logging.getLogger("strata.worker")


class _Forwarder(logging.Handler):
    def __init__(self, channel: WorkerChannel) -> None:
        super().__init__()
        self._channel = channel

    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(ConnectionError):
            self._channel.send(Note(record.levelno, self.format(record)))


async def _serve(channel: WorkerChannel) -> None:
    load = await channel.receive()
    assert isinstance(load, Load)
    if load.goal == "survey":
        channel.send(_survey(load))
        return
    file = open_model(load.path, load.ple_path)
    outline = describe(file, Settings(rope_scaling=load.rope_scaling, rope_scale=load.rope_scale))
    if load.kv_resident and not outline.source.sparse:
        _log.warning("this model has no sparse attention, so all of its KV cache stays resident")
    device = open_device(load.device, threads=load.threads)
    if complaint := idle_limits(device.info, load):
        _log.warning("%s", complaint)
    target = target_of(device.info)
    may_help = not target.cpu and load.resident_experts is not False
    own = own_bytes(outline.vocab_size, outline.source.ngrams is not None, may_help)
    room = find_room(device.info, load, Ram(memory_bytes(), available_bytes()), own)
    try:
        model, load, plan = choose(file, load, target, room)
    except OptionError as error:
        raise OptionError(f"{error}{limits_in_force(device.info, load)}") from None
    load = replace(load, prefill=plan.programs.prefill)  # spares later plans the search for it
    open_cpu = cache(partial(open_device, "cpu", threads=load.threads))
    if complaint := idle_residence(load, plan, target):
        _log.warning("%s", complaint)
    if may_help and load.resident_experts is None and plan.mirror_slots:
        load = replace(load, resident_experts=await cpu_is_faster(plan, device, open_cpu))
        plan = make_plan(model, load, target, room) if load.resident_experts else plan
    planned = memory_plan(plan, load, room)
    del plan  # its programs are large, and the runner makes its own
    if load.goal == "plan":
        channel.send(Planned(planned))
        return
    _log.info("%s", planned)
    with DirectReader(deadline=load.window_timeout) as reader:
        runner = await Runner.load(model, load, device, reader, channel.send, room, open_cpu)
        if (final := memory_plan(runner.plan, load, room)) != planned:  # a fast kernel was set aside
            _log.info("%s", final)
        channel.send(replace(runner.ready, memory=final))
        await Server(channel, runner, load.window_timeout).serve()


def _survey(load: Load) -> Surveyed:
    """By all of RAM rather than what is available now, so that a resumed download gets the same answer."""
    logging.disable(logging.WARNING)  # the worker that loads the model will give them
    info = open_device(load.device, threads=load.threads).info
    room = find_room(info, load, Ram(memory_bytes(), memory_bytes()), own_bytes(0, has_ngrams=True))
    if room.host_bytes is None:
        return Surveyed(0, room.free_bytes)
    return Surveyed(room.free_bytes, room.host_bytes)


def _failure(error: BaseException) -> Failed:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, StrataError):
        return Failed(type(error).__name__, str(error))
    _log.debug("%s", "".join(traceback.format_exception(error)))
    return Failed(DeviceError.__name__, f"the worker failed on an internal error: {error!r}")


def _end_with_engine(connection: socket.socket) -> NoReturn:
    """On a thread, so that it works while the driver holds the main one."""
    poller = select.poll()
    poller.register(connection, select.POLLRDHUP)
    poller.poll()
    os._exit(0)


def main() -> NoReturn:
    connection = socket.socket(fileno=int(sys.argv[-1]))
    threading.Thread(target=_end_with_engine, args=[connection], daemon=True).start()
    channel = WorkerChannel(connection)
    logging.getLogger("strata").addHandler(_Forwarder(channel))
    logging.getLogger("strata").setLevel(logging.DEBUG)
    logging.getLogger("strata.models").setLevel(logging.ERROR)  # the engine has read the same file

    async def serve() -> NoReturn:
        try:
            await _serve(channel)
        except Exception as error:
            with contextlib.suppress(ConnectionError):
                channel.send(_failure(error))
        # Nothing is cleaned up: a driver in trouble may block for ever in any call.
        os._exit(1)

    anyio.run(serve)


if __name__ == "__main__":
    main()
