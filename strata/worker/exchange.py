"""Turns a window's messages into the records that kernels read, and their answers back."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from strata._errors import DeviceError
from strata.ops.program import Region
from strata.ops.records import CHOICE, JOB_ROWS, NO_TOKEN, PAGE, PICK, ROW
from strata.worker.messages import Choice, Pick, Span
from strata.worker.programs import Programs


class Exchange:
    """Write only while no program is in flight, and read only after its fence."""

    def __init__(self, programs: Programs, view: Callable[[Region], memoryview]) -> None:
        window, picks = programs.window, programs.picks
        self._entries = programs.table_entries
        self._live = view(window.host("live")).cast("I")
        self._tables = np.frombuffer(view(window.host("tables")), "<u4")
        self._rows = np.frombuffer(view(window.host("rows")), ROW)
        self._live_picks = view(picks.host("live")).cast("I")
        self._picked_rows = view(picks.host("rows")).cast("I")
        self._picks = np.frombuffer(view(picks.host("records")), PICK)
        self._settings = self._picks[[name for name in PICK.names or () if name != "biases"]]
        self._masks = np.frombuffer(view(programs.masks.at()), np.uint8).reshape(JOB_ROWS, -1)
        self._choices = np.frombuffer(view(programs.choices.at()), CHOICE)

    def write_rows(self, spans: Sequence[Span]) -> int:
        """Returns their number."""
        rows: list[tuple[int, int, int, int]] = []
        for span in spans:
            start = span.sequence * self._entries
            table = self._tables[start : start + self._entries]
            if span.pages:
                table[span.first_page : span.first_page + len(span.pages)] = span.pages
            for position, token in enumerate(span.tokens, span.start):
                rows.append((token, position, start, table.item(position // PAGE) * PAGE + position % PAGE))
        self._rows[: len(rows)] = rows
        self._live[0] = len(rows)
        return len(rows)

    def write_picks(self, picks: Sequence[Pick]) -> None:
        self._live_picks[0] = len(picks)
        for index, pick in enumerate(picks):
            sampler = pick.sampler
            _, position, table, _ = self._rows.item(pick.row)
            self._picked_rows[index] = pick.row
            self._settings[index] = (
                *(position, table, sampler.prompt_length, NO_TOKEN if pick.forced is None else pick.forced),
                *(sampler.seed, sampler.top_k, sampler.top_logprobs, len(sampler.biases), bool(pick.mask)),
                *(sampler.temperature, sampler.top_p, sampler.min_p),
                *(sampler.repetition_penalty, sampler.presence_penalty, sampler.frequency_penalty),
            )
            if sampler.biases:
                self._picks["biases"][index, : len(sampler.biases)] = sampler.biases
            if pick.mask:
                self._masks[index, : len(pick.mask)] = np.frombuffer(pick.mask, np.uint8)

    def read_choices(self, picks: Sequence[Pick]) -> list[Choice]:
        choices = []
        for index, pick in enumerate(picks):
            (token, logprob), top = self._choices[index].item()
            if math.isnan(logprob):
                position = self._rows["position"][pick.row]
                remedy = "if this repeats, the model file is damaged: download it again"
                raise DeviceError(f"the logits at position {position} are not finite; {remedy}")
            choices.append(Choice(token, logprob, top[: pick.sampler.top_logprobs].tolist()))
        return choices
