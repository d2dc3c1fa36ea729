"""A worker process that follows a script and needs no device.

    workers = scripted_worker.install(monkeypatch, tmp_path, Script(tokens=[5, 6, 7]))
    async with strata.Engine.open(tiny_gguf) as engine: ...

The first worker follows the first script, its replacement the second, and the last script repeats.
`workers.pids()`, `.loads()` and `.windows()` tell what happened; `.rewrite(*scripts)` changes the
scripts for workers yet to start. In another process, run `Workers(folder, *scripts).bootstrap` as
Python code before opening an engine.

An engine in this process notes its waits before a restart in `workers.pauses` and skips them. Once it has
given the device up, it waits for `workers.allow_probe()`.

Output token i of every request is `tokens[i % len(tokens)]`. The logprob of any token t is
`logprob(t)`, and its rivals are t + 1, t + 2 and so on. So a script that repeats itself is soon drafted
from its own text, and a test that counts windows opens its engine with `spec=0`.
"""

import asyncio
import itertools
import os
import socket
import struct
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import anyio
import anyio.lowlevel
import msgspec

from strata._activity import WindowTiming
from strata._model import MemoryPlan
from strata._types import ExpertTraffic
from strata.worker import messages
from strata.worker.channel import WorkerChannel
from strata.worker.launch import WorkerLaunch
from strata.worker.leases import step_after
from strata.ze.trace import Trace
from tests.support.stand_ins import bootstrap, use_program


class Script(msgspec.Struct, kw_only=True):
    tokens: list[int] = msgspec.field(default_factory=lambda: [7])
    delay: float = 0.0  # seconds per window
    beats: int = 0  # sent during that delay
    # "stall", "chatter" (a stall that logs), "beat", "exit", "garbage", "hold" (until `workers.release()`),
    # or the name of an error class to report
    fault: str | None = None
    # This worker's window number, from 0, transfers aside; or "open" or "load"; or "idle", after it;
    # or "guess", whenever the draft layer is asked for one
    at: int | str = 0
    poison: int | None = None  # in place of `at`, any window that holds this token
    stage: int | None = None  # of a split's workers, only the one that begins at this layer has the fault
    message: str = "scripted failure"  # of a reported error
    causes: dict[str, str] = {}  # its attributes
    trace: tuple[str, str, int] | None = None  # at the fault: a queue, its lists, and the layers done
    most_rss_bytes: int | None = None
    context: int = 131_072  # the most that it chooses
    kv: str = "fp16"  # its choice
    prefill: int = 16  # likewise
    state_bytes: int = 0  # of a recurrent model's sequence
    lag: int = 0  # windows that a save outlasts its own by; with `stage`, in that stage alone
    runs_ahead: bool = False  # it uses its leases; otherwise it ends each at its first step
    uses: list[float] | None = None  # of each expert, sent with every answer
    draft_layer: bool = False  # it claims to have one, which guesses nothing
    vram_bytes: int = 0  # of the machine, as is the RAM
    ram_bytes: int = 0
    used_bytes: int = 0  # of the VRAM, as its driver reports


_PROBE_SECONDS = 30
_PAGE_BYTES = 1024
_PARKING_BYTES = 1 << 20  # its choice
_VARIABLES = ("STRATA_COPY_ENGINE", "STRATA_SIM_FAULT", "ZE_AFFINITY_MASK")

PROMPT_TRAFFIC = ExpertTraffic(vram=2, ram=4, disk=2, link_bytes=6_000_000, disk_bytes=2_000_000)
STEP_TRAFFIC = ExpertTraffic(vram=3, ram=1, link_bytes=1_000_000, stalled_seconds=0.25)


def logprob(token):
    return -(token + 1) / 1024


class Workers:
    def __init__(self, folder, *scripts):
        self.folder = Path(folder)
        self.program = (__file__, str(folder))
        self.bootstrap = bootstrap(self.program)
        self.pauses = []
        self._probes = asyncio.Semaphore(0)
        self.rewrite(*scripts)

    def rewrite(self, *scripts):
        (self.folder / "scripts.json").write_bytes(msgspec.json.encode(scripts or [Script()]))

    def release(self):
        (self.folder / "released").touch()

    def allow_probe(self):
        self._probes.release()

    async def _pause(self, seconds):
        self.pauses.append(seconds)
        await (self._probes.acquire() if seconds >= _PROBE_SECONDS else anyio.lowlevel.checkpoint())

    def pids(self):
        return _read(self.folder / "pids", int)

    def loads(self):
        return _read(self.folder / "loads", WorkerLaunch)

    def environments(self):
        """The variables that the engine may set for a worker."""
        return _read(self.folder / "environments", dict[str, str])

    def windows(self, pid=None):
        """Those with a segment."""
        return [window for window in self.all_windows(pid) if window.segments]

    def transfers(self, pid=None):
        return [transfer for window in self.all_windows(pid) for transfer in window.transfers]

    def all_windows(self, pid=None):
        return _read(self.folder / (f"windows of {pid}" if pid else "windows"), messages.Window)


def install(monkeypatch, folder, *scripts):
    workers = Workers(folder, *scripts)
    use_program(monkeypatch, workers.program)
    real = {name: getattr(anyio, name) for name in ("CancelScope", "Event", "current_time")}
    unhurried = SimpleNamespace(**real, sleep=workers._pause)
    monkeypatch.setattr("strata.engine.workers.supervisor.anyio", unhurried)
    return workers


def _read(path, kind):
    whole_lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    return [msgspec.json.decode(line, type=kind) for line in whole_lines]


def _append(path, value):
    with path.open("ab") as file:
        file.write(msgspec.json.encode(value) + b"\n")


def _misbehave(script, launch, folder, connection, channel):
    fault, parent = script.fault, os.getppid()
    if script.trace:
        (trace := Trace()).keep_in(launch.trace)
        trace.running(*script.trace[:2])
        trace.passed(script.trace[2])
    if fault in ("stall", "chatter", "hold"):
        while os.getppid() == parent:
            if fault == "hold" and (folder / "released").exists():
                return
            if fault == "chatter":
                channel.send(messages.Note(10, "still here"))
            time.sleep(0.02)
    elif fault == "beat":
        channel.send(messages.Beat())
        return
    elif fault == "exit":
        print("scripted last words", file=sys.stderr)
    elif fault == "garbage":
        connection.sendall(b"\xff" * 16)
    else:
        channel.send(messages.Failed(fault, script.message, script.causes))
    sys.exit(3)


def choose_token(script, window, pick):
    token = pick.forced
    if token is None:
        positions = [
            at
            for segment in window.segments
            for at in range(segment.start, segment.start + len(segment.tokens))
        ]
        index = positions[pick.row] + 1 - pick.sampler.prompt_length
        token = script.tokens[index % len(script.tokens)]
    top = [(token + rank, logprob(token + rank)) for rank in range(pick.sampler.top_logprobs)]
    return messages.SampledToken(token, logprob(token), top)


def _timing(window):
    return WindowTiming(
        prompt=window.prompt,
        launches=5,
        device_seconds=0.5 if window.prompt else 0.007,
        stalled_seconds=0.001,
        host_seconds=0.002,
        kernels=(),
        copy_bytes_per_second=None,
    )


def _plan(script, launch):
    return MemoryPlan(
        device="scripted",
        layers=launch.stage and (launch.stage.first, launch.stage.end),
        max_context=min(launch.choices.max_context, script.context)
        if launch.choices.auto_context
        else launch.choices.max_context,
        kv=script.kv if launch.choices.kv == "auto" else launch.choices.kv,
        prefill=launch.choices.prefill or script.prefill,
        parallel=launch.options.parallel,
        dense_bytes=60,
        kv_bytes=20,
        scratch_bytes=3,
        slot_bytes=40,
        mirror_bytes=0,
        host_buffer_bytes=1,
        conversation_bytes=_PARKING_BYTES
        if launch.choices.parking_bytes is None
        else launch.choices.parking_bytes,
        experts=8,
        expert_slots=launch.choices.expert_cache or 8,
        lent_slots=0,
        mirror_slots=0,
        experts_on_disk=8 - (launch.choices.expert_cache or 8),
        device_free_bytes=1000,
        host_free_bytes=None,
        other_programs_bytes=script.used_bytes
        if launch.choices.others_bytes is None
        else launch.choices.others_bytes,
    )


class _Saves:
    """Lets each save last for `lag` windows after its own, or until the next save."""

    def __init__(self, lag):
        self._lag, self._left, self._under_way = lag, 0, []

    def ended_by(self, window):
        ended, self._left = [], self._left - 1
        for transfer in window.transfers:
            if transfer.restore:
                ended.append(transfer.id)
            else:
                ended += self._under_way
                self._under_way, self._left = [transfer.id], self._lag
        if self._left <= 0:
            ended += self._under_way
            self._under_way = []
        return ended


def _is_recalled(channel):
    while isinstance(message := channel.poll(), messages.Masks):
        pass
    return message is not None


async def serve(folder, connection):
    channel = WorkerChannel(connection)
    scripts = msgspec.json.decode((folder / "scripts.json").read_bytes(), type=list[Script])
    script = scripts[min(len(_read(folder / "pids", int)), len(scripts) - 1)]
    _append(folder / "pids", os.getpid())

    def reach(point, tokens=()):
        due = script.at == point if script.poison is None else script.poison in tokens
        if script.fault and due and (script.stage is None or script.stage == launch.stage.first):
            _misbehave(script, launch, folder, connection, channel)

    launch = await channel.receive()
    _append(folder / "loads", launch)
    _append(folder / "environments", {name: os.environ[name] for name in _VARIABLES if os.environ.get(name)})
    memory = _plan(script, launch)
    if launch.goal == "survey":
        cards = [messages.SurveyedDevice(name, script.vram_bytes) for name in launch.device.split(",")]
        return channel.send(messages.Surveyed(cards, script.ram_bytes))
    reach("open")
    channel.send(messages.Planned(memory, "1.2.3"))
    if launch.goal == "plan":
        return
    channel.send(messages.Note(20, "scripted note"))
    channel.send(messages.Loading("kernels", 1, 1))
    reach("load")
    channel.send(messages.Loading("weights", 100, 100))
    ready = messages.Ready(
        pages=-(-memory.max_context // messages.PAGE_TOKENS),
        records=[(_PAGE_BYTES, script.state_bytes)],
        most_rss_bytes=script.most_rss_bytes,
        memory=memory,
        has_draft_layer=script.draft_layer,
    )
    uses = script.uses and struct.pack(f"{len(script.uses)}f", *script.uses)
    channel.send(ready)
    reach("idle")
    numbers, leased = itertools.count(), None
    saves = _Saves(script.lag if script.stage is None or script.stage == launch.stage.first else 0)
    while True:
        window = leased or await channel.receive()
        if isinstance(window, messages.Recall | messages.Masks):
            continue
        if not leased:
            _append(folder / "windows", window)
            _append(folder / f"windows of {os.getpid()}", window)
        acknowledged = saves.ended_by(window)
        if not window.segments:
            channel.send(messages.StepOutput([], acknowledged=acknowledged))
            continue
        if any(segment.ahead for segment in window.segments):
            reach("guess")
        reach(next(numbers), [token for segment in window.segments for token in segment.tokens])
        for _ in range(script.beats):
            await anyio.sleep(script.delay / (script.beats + 1))
            channel.send(messages.Beat())
        await anyio.sleep(script.delay / (script.beats + 1))
        sampled = [choose_token(script, window, sample) for sample in window.samples]
        goes_on = script.runs_ahead and window.lease and not _is_recalled(channel)
        step = step_after(window, sampled, []) if goes_on else None
        leased = step and step.window
        output = messages.StepOutput(
            sampled,
            timing=_timing(window) if window.timing else None,
            traffic=PROMPT_TRAFFIC if window.prompt else STEP_TRAFFIC,
            uses=uses,
            acknowledged=acknowledged,
            next_drafts=leased and [segment.drafts for segment in leased.segments],
        )
        channel.send(output)


if __name__ == "__main__":
    try:
        anyio.run(serve, Path(sys.argv[1]), socket.socket(fileno=int(sys.argv[2])))
    except (EOFError, ConnectionError):
        sys.exit(0)
