"""The worker process, `python -m strata.worker FD`. It serves one engine over the socket FD.

It reads a `WorkerLaunch`, opens the device, plans its memory, loads the model and then runs windows. It ends
with its engine, or after its first error, which it reports.
"""

import contextlib
import dataclasses
import logging
import os
import socket
import traceback
from functools import cache, partial
from typing import NoReturn

import anyio
from msgspec.structs import replace

from strata._errors import DeviceError, OptionError, StrataError, causes_of, first_error
from strata.devices import fault_injector, open_device
from strata.linux.child import connect_to_parent
from strata.linux.machine import available_bytes, memory_bytes, resident_bytes
from strata.models.reader import Settings
from strata.models.registry import describe
from strata.ops.kernels import target_of
from strata.weights.direct import DirectReader
from strata.weights.gguf_files.fingerprint import check_stamps
from strata.weights.gguf_files.model_file import open_model
from strata.worker.channel import WorkerChannel
from strata.worker.execution.cpu_experts import threads_beside_card
from strata.worker.execution.rigged_drafts import draft_rig
from strata.worker.execution.runner import Runner
from strata.worker.launch import WorkerLaunch
from strata.worker.messages import Failed, Note, Planned
from strata.worker.planning.budget import (
    Ram,
    find_budget,
    idle_limits,
    limits_in_force,
    loose_cap,
    most_rss_bytes,
    own_bytes,
    thin_reserve,
    with_usual_cache,
)
from strata.worker.planning.context_length import PlannedModel, choose, memory_plan
from strata.worker.planning.disk_relief import relieved
from strata.worker.planning.misses import cpu_experts_warning, cpu_pays, measure_rates
from strata.worker.planning.named_machine import named_device, named_ram
from strata.worker.planning.plan import MemoryBudget, make_plan
from strata.worker.planning.survey import survey
from strata.worker.serving import WindowLoop
from strata.ze.adapter import DeviceInfo

_log = logging.getLogger("strata.worker")


class _Forwarder(logging.Handler):
    """Sends the worker's log records to the engine."""

    def __init__(self, channel: WorkerChannel) -> None:
        super().__init__()
        self._channel = channel

    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(ConnectionError):
            self._channel.send(Note(record.levelno, self.format(record)))


async def _serve(channel: WorkerChannel) -> None:
    """Does what the engine's launch asks for. It returns only if the goal is a survey or a plan."""
    launch = await channel.receive()
    assert isinstance(launch, WorkerLaunch)
    if launch.goal == "survey":
        channel.send(survey(launch))
        return

    # Read the files, and make sure that they are still those that the engine read.
    file = open_model(launch.files.path, launch.files.ple_path)
    draft = None if launch.files.draft_path is None else open_model(launch.files.draft_path)
    mmproj = None if launch.files.mmproj_path is None else open_model(launch.files.mmproj_path)
    check_stamps(launch.files.stamps)
    stamps = {path: stamp for each in (file, draft, mmproj) if each for path, stamp in each.stamps.items()}
    outline = describe(
        file, Settings(rope_scaling=launch.options.rope_scaling, rope_scale=launch.options.rope_scale)
    )
    if launch.options.kv_resident and not outline.is_sparse and not (launch.stage and launch.stage.first):
        _log.warning("this model has no sparse attention, so all of its KV cache stays resident")

    rig = draft_rig(file)

    def settle(launch: WorkerLaunch, info: DeviceInfo, ram: Ram) -> tuple[PlannedModel, MemoryBudget, int]:
        """Settles every choice that the launch leaves open. Also returns the processes' own bytes."""
        if complaint := idle_limits(info, launch) or thin_reserve(info, launch) or loose_cap(launch, ram):
            _log.warning("%s", complaint)
        target = target_of(info)
        own = own_bytes(
            outline.vocab_size, outline.description.ngrams is not None, beside_card=not target.cpu
        )

        def fit(launch: WorkerLaunch) -> tuple[PlannedModel, MemoryBudget]:
            budget = find_budget(info, launch, ram, own)
            try:
                return choose(file, launch, target, budget, draft, mmproj), budget
            except OptionError as error:
                if smaller := with_usual_cache(info, launch, ram, own):
                    return fit(smaller)
                raise OptionError(f"{error}{limits_in_force(info, launch)}") from None

        planned, budget = fit(launch)
        if budget.parking_bytes < (launch.choices.parking_bytes or 0):
            _log.warning(
                "the conversation cache gets %d MiB, since the RAM left allows no more",
                budget.parking_bytes >> 20,
            )
        if modest := relieved(launch, planned, budget):
            planned, budget = fit(modest)
        return planned, budget, own

    if launch.machine:
        planned, budget, _ = settle(
            launch, named_device(launch.machine, launch.device), named_ram(launch.machine)
        )
        channel.send(Planned(memory_plan(planned.plan, planned.launch, budget)))
        return

    # Open the device, and plan within its memory and the RAM that is free.
    injector = fault_injector()
    device = open_device(
        launch.device, threads=launch.options.threads, pci_address=launch.pci_address, injector=injector
    )
    if launch.trace is not None:
        device.trace.keep_in(launch.trace)
    available = launch.stage.ram_available if launch.stage else available_bytes()
    planned, budget, own = settle(launch, device.info, Ram(memory_bytes(), available + launch.parked_bytes))
    (model, launch, plan), target = planned, target_of(device.info)
    launch = launch.choosing(prefill=plan.programs.prefill)  # spares later plans the search for it
    open_cpu = cache(partial(open_device, "cpu", threads=threads_beside_card(launch.options.threads)))
    if complaint := cpu_experts_warning(launch, plan, target):
        _log.warning("%s", complaint)
    if not target.cpu and plan.mirror_slots and launch.choices.resident_experts is not False:
        launch = replace(launch, miss_rates=await measure_rates(plan, device, open_cpu()))
        if launch.choices.resident_experts is None:
            launch = launch.choosing(resident_experts=cpu_pays(plan, launch.miss_rates))
            plan = make_plan(model, launch, target, budget) if launch.choices.resident_experts else plan
    channel.send(Planned(memory_plan(plan, launch, budget), device.info.driver_version))
    del plan, planned  # the programs are large, and the runner makes its own
    if launch.goal == "plan":
        return

    # Load the weights, and run windows until the engine hangs up.
    with DirectReader(deadline=launch.window_timeout, threads=launch.read_threads, stamps=stamps) as reader:
        runner = await Runner.load(model, launch, device, reader, channel.send, budget, open_cpu)
        in_ram = not device.info.discrete or device.info.emulated
        most = most_rss_bytes(runner.ready.memory, own, resident_bytes(), device_in_ram=in_ram)
        ready = replace(runner.ready, most_rss_bytes=most)
        if rig:
            runner.rig, name = rig, f"{ready.memory.device}, {rig}"
            ready = replace(ready, memory=dataclasses.replace(ready.memory, device=name))
        channel.send(ready)
        on_window = injector.next_window if injector else lambda: None
        await WindowLoop(channel, runner, launch.window_timeout, on_window, _ring(launch)).serve()


def _ring(launch: WorkerLaunch) -> tuple[WorkerChannel, WorkerChannel] | None:
    """Returns a stage's channels from the stage before, and to the stage after."""
    if not (launch.stage and launch.stage.ring):
        return None
    before, after = (WorkerChannel(socket.socket(fileno=each)) for each in launch.stage.ring)
    return before, after


def _failure(error: BaseException) -> Failed:
    """Returns the message that reports an error to the engine. One not raised on purpose is logged too."""
    error = first_error(error)
    if isinstance(error, StrataError):
        return Failed(type(error).__name__, str(error), causes_of(error))
    _log.debug("%s", "".join(traceback.format_exception(error)))
    return Failed(DeviceError.__name__, f"the worker failed on an internal error: {error!r}")


def main() -> NoReturn:
    channel = WorkerChannel(connect_to_parent())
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
