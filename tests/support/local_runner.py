"""A runner in the test's own process, where its queues and its reads can be disturbed."""

from contextlib import asynccontextmanager

from strata.devices import open_device
from strata.engine.scheduling.prompt import Prompt
from strata.engine.scheduling.request_state import RequestState
from strata.engine.scheduling.scheduler import Scheduler
from strata.models.reader import Settings
from strata.models.registry import BUILDERS, describe
from strata.weights.direct import DirectReader
from strata.weights.gguf_files.model_file import open_model
from strata.worker.execution.runner import Runner
from strata.worker.messages import PAGE_TOKENS, Sampler, SampleRequest, Segment, Window
from strata.worker.planning.plan import MemoryBudget
from tests.support.launches import launch_of

CONTEXT = 512


class Local:
    def __init__(self, runner, device, cpu):
        self.runner, self.device, self.cpu, self.plan = runner, device, cpu, runner.plan
        self.traffic = {True: [], False: []}  # of prompt chunks, and of decode steps
        self.places = b""  # as last reported

    async def pick(self, window):
        sent = []
        self.runner.conclude(await self.runner.run(window, lambda: None), sent.append)
        (step_output,) = sent
        self.traffic[window.prompt].append(step_output.traffic)
        self.places = step_output.places or self.places
        return step_output

    async def answer(self, prompt, count, **sampling):
        """The choices, with the five likeliest tokens of each."""
        scheduler = Scheduler(self.runner.ready)
        scheduler.submit(
            RequestState(
                prompt=Prompt(prompt), max_tokens=count, sampler=Sampler(**{"top_logprobs": 5} | sampling)
            )
        )
        choices = []
        while window := scheduler.plan():
            step_output = await self.pick(window)
            choices += scheduler.record(window, step_output)[0].generated
        return choices

    async def decode(self, prompt, texts):
        """The choices that follow each token of `texts`, one window each, after a prompt of one chunk."""
        pages, start, choices = list(range(CONTEXT // PAGE_TOKENS)), 0, []
        for tokens in [prompt, *texts]:
            picks = [SampleRequest(row, Sampler(top_logprobs=5)) for row in range(len(tokens)) if start]
            window = Window(not start, [Segment(0, start, tokens, 0, pages)], picks)
            step_output = await self.pick(window)
            choices, start = choices + step_output.sampled, start + len(tokens)
        return choices

    def total(self, field, prompt=False):
        return sum(getattr(traffic, field) for traffic in self.traffic[prompt])


@asynccontextmanager
async def local_runner(
    path,
    device_name,
    *,
    device=None,
    mirror=0,
    settings=None,
    builders=BUILDERS,
    read_deadline=60,
    list_bytes=0,
    **fields,
):
    """`mirror` counts slots of the largest size. A `device` that is given is used, and closed."""
    model = describe(open_model(path), Settings(**settings or {}), builders)
    largest = max((experts.slot_bytes for experts in model.description.experts), default=0)
    launch = launch_of(
        path, device_name, CONTEXT, stream_experts=mirror > 0, mirror_bytes=mirror * largest, **fields
    )
    device = device or open_device(device_name)
    cpu = None if device.info.kind == "cpu" else open_device("cpu")
    budget = MemoryBudget(
        device.info.name, 8 << 30, device.info.max_alloc_bytes, 8 << 30, list_bytes=list_bytes
    )
    try:
        with DirectReader(deadline=read_deadline) as reader:
            runner = await Runner.load(model, launch, device, reader, lambda _: None, budget, lambda: cpu)
            yield Local(runner, device, cpu)
    finally:
        if cpu:
            cpu.close()
        device.close()
