"""Turns a window's messages into the records that kernels read, and their answers back."""

import math
import struct
from collections.abc import Callable, Sequence

import numpy as np

from strata._errors import DeviceError
from strata.ops.program import Region
from strata.ops.records import CHOICE, IMAGE_ROW, JOB_ROWS, NO_TOKEN, PAGE, PICK, ROW, SCORED
from strata.worker.messages import SampledToken, SampleRequest, Segment
from strata.worker.planning.programs import Programs


def _packer(record: np.dtype[np.void], without: str = "") -> struct.Struct:
    """Returns a Struct for a record. A decode step avoids numpy, whose code has left the caches by then."""
    codes = {"<u4": "I", "<u8": "Q", "<f4": "f"}
    return struct.Struct(
        "<" + "".join(codes[record[name].str] for name in record.names or () if name != without)
    )


_ROW, _SETTINGS, _SCORED = _packer(ROW), _packer(PICK, without="biases"), _packer(SCORED)


class Exchange:
    """Writes a window's rows and sample requests into the programs' mailboxes, and reads the sampled tokens.

    Write only while no program is in flight, and read only after its fence. A stage before the last samples
    nothing.
    """

    def __init__(self, programs: Programs, view: Callable[[Region], memoryview]) -> None:
        window, samples = programs.window, programs.picks
        self._entries = programs.caches.config.table_entries
        self._live = view(window.host("live")).cast("I")
        self._drafted = view(window.host("drafted")).cast("I")
        self._tables = view(window.host("tables")).cast("I")
        self._rows = view(window.host("rows"))
        if not programs.model.answers:
            return
        self._vocab_size = programs.model.vocab_size
        self._live_samples = view(samples.host("live")).cast("I")
        self._sampled_rows = view(samples.host("rows")).cast("I")
        self._samples = view(samples.host("records"))
        self._masks = np.frombuffer(view(programs.masks.at()), np.uint8).reshape(JOB_ROWS, -1)
        self._sampled = view(programs.choices.at())

    def write_rows(self, segments: Sequence[Segment]) -> int:
        """Writes a row for each token, and the new entries of the page tables. Returns the number of rows."""
        count = 0
        drafted = 0  # a bit for each row that holds a draft
        for segment in segments:
            start, length = segment.sequence * self._entries, len(segment.tokens)
            if segment.pages:
                first = start + segment.first_page
                np.asarray(self._tables)[first : first + len(segment.pages)] = segment.pages
            if length <= JOB_ROWS:
                for row, (position, token) in enumerate(enumerate(segment.tokens, segment.start), count):
                    cell = self._tables[start + position // PAGE] * PAGE + position % PAGE
                    rope_position = position - segment.rope_lag
                    _ROW.pack_into(
                        self._rows, row * _ROW.size, token, position, start, cell, rope_position, 0
                    )
            else:
                rows = np.frombuffer(self._rows, ROW)[count : count + length]
                positions = segment.start + np.arange(length)
                rows["token"], rows["position"], rows["table"] = segment.tokens, positions, start
                rows["rope_position"], rows["image"] = positions - segment.rope_lag, 0
                rows["cell"] = np.asarray(self._tables)[start + positions // PAGE] * PAGE + positions % PAGE
            if images := segment.images:
                rows = np.frombuffer(self._rows, ROW)[count : count + length]
                rows["rope_position"] = images.rope_positions
                marks = [IMAGE_ROW | each.line << 16 | each.column for each in images.rows]
                rows["image"][[each.row for each in images.rows]] = marks
            count += length
            for row in range(count - segment.drafted, count):
                drafted |= 1 << row
        self._live[0], self._drafted[0] = count, drafted
        return count

    def write_samples(self, samples: Sequence[SampleRequest]) -> None:
        """Writes up to JOB_ROWS sample requests, whose rows must have been written."""
        self._live_samples[0] = len(samples)
        for index, sample in enumerate(samples):
            sampler = sample.sampler
            _, position, table, *_ = _ROW.unpack_from(self._rows, sample.row * _ROW.size)
            self._sampled_rows[index] = sample.row
            _SETTINGS.pack_into(
                self._samples,
                index * PICK.itemsize,
                position,
                table,
                sampler.prompt_length,
                NO_TOKEN if sample.forced is None else sample.forced,
                sampler.seed,
                sampler.top_k,
                sampler.top_logprobs,
                len(sampler.biases),
                bool(sample.mask),
                sampler.temperature,
                sampler.top_p,
                sampler.min_p,
                sampler.repetition_penalty,
                sampler.presence_penalty,
                sampler.frequency_penalty,
            )
            if sampler.biases:
                np.frombuffer(self._samples, PICK)["biases"][index, : len(sampler.biases)] = sampler.biases
            if sample.mask:
                self._masks[index, : len(sample.mask)] = np.frombuffer(sample.mask, np.uint8)

    def read_sampled(self, samples: Sequence[SampleRequest]) -> list[SampledToken]:
        """Returns the tokens for these sample requests, or raises DeviceError if a logit was not finite."""
        sampled = []
        for index, sample in enumerate(samples):
            token, logprob = _SCORED.unpack_from(self._sampled, index * CHOICE.itemsize)
            if math.isnan(logprob) or token >= self._vocab_size:
                position = np.frombuffer(self._rows, ROW)["position"][sample.row]
                remedy = "if this repeats, the model file is damaged: download it again"
                raise DeviceError(f"the logits at position {position} are not finite; {remedy}")
            top = []
            if wanted := sample.sampler.top_logprobs:
                top = np.frombuffer(self._sampled, CHOICE)["top"][index, :wanted].tolist()
            sampled.append(SampledToken(token, logprob, top))
        return sampled
