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
        self._chosen = self._choices["chosen"]

    def write_rows(self, spans: Sequence[Span]) -> int:
        """Returns their number."""
        count = 0
        for span in spans:
            start, length = span.sequence * self._entries, len(span.tokens)
            if span.pages:
                first = start + span.first_page
                self._tables[first : first + len(span.pages)] = span.pages
            if length == 1:  # for which numpy's arithmetic is ten times slower than Python's
                cell = self._tables.item(start + span.start // PAGE) * PAGE + span.start % PAGE
                self._rows[count] = span.tokens[0], span.start, start, cell
            else:
                rows, positions = self._rows[count : count + length], span.start + np.arange(length)
                rows["token"], rows["position"], rows["table"] = span.tokens, positions, start
                rows["cell"] = self._tables[start + positions // PAGE] * PAGE + positions % PAGE
            count += length
        self._live[0] = count
        return count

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
            token, logprob = self._chosen.item(index)
            if math.isnan(logprob):
                position = self._rows["position"][pick.row]
                remedy = "if this repeats, the model file is damaged: download it again"
                raise DeviceError(f"the logits at position {position} are not finite; {remedy}")
            wanted = pick.sampler.top_logprobs
            choices.append(
                Choice(token, logprob, self._choices["top"][index, :wanted].tolist() if wanted else [])
            )
        return choices
