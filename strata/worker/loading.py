"""Allocates a plan's expert tiers, and puts a model's weights in place."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from strata.experts.meter import Meter
from strata.experts.mover import Mover
from strata.experts.placement import Placement
from strata.experts.sizing import shelves_of
from strata.experts.staging import Stager
from strata.experts.store import ExpertStore
from strata.experts.tiers import Tiers
from strata.experts.upload import Piece, Uploader, pieces_of
from strata.models.architecture import Architecture
from strata.ops.binding import Binding
from strata.ops.program import Region
from strata.weights.small import read_floats
from strata.worker.messages import Load, Loading
from strata.worker.plan import Plan
from strata.ze.device import Device
from strata.ze.memory import Buffer


async def load_weights(
    model: Architecture,
    load: Load,
    plan: Plan,
    device: Device,
    binding: Binding,
    uploader: Uploader,
    report: Callable[[Loading], None],
) -> ExpertStore:
    def buffers(slots: Mapping[int, Sequence[Region]]) -> dict[int, list[Buffer]]:
        return {size: [*map(binding.buffer, regions)] for size, regions in slots.items()}

    layers, ranking = model.source.experts, np.frombuffer(load.ranking, "<u4")
    placement = Placement(shelves_of(layers), plan.pools, ranking, frozen=not load.adapt_every)
    tiers = Tiers(device, layers, placement, plan.pools, buffers(plan.lent), plan.arena_bytes)
    await _upload(uploader, list(_first_pieces(model, binding, tiers)), report)

    meter, stager, timeout = Meter(), None, load.window_timeout
    if plan.staging:
        stager = Stager(device.copy, uploader, tiers, [*map(buffers, plan.staging.areas)], meter, timeout)
    places = np.frombuffer(binding.view(plan.programs.places.at()), "<u8")[: plan.experts]
    tallies = np.frombuffer(binding.view(plan.programs.tallies.at()), "<u4")[: plan.experts]
    mover = Mover(device.copy, tiers, timeout)
    return ExpertStore(tiers, uploader, mover, stager, meter, places, tallies, load.adapt_every)


def _first_pieces(model: Architecture, binding: Binding, tiers: Tiers) -> Iterator[Piece]:
    yield from (Piece(data, buffer) for data, buffer in binding.contents())
    for vector in model.source.vectors:
        values = read_floats(vector.tensor).reshape(-1, vector.taps).T
        yield Piece(values.tobytes(), binding.buffer(vector.storage.at()))
    for matrix in model.source.matrices:
        yield from pieces_of(matrix, binding.buffer(matrix.storage.at()))
    yield from tiers.first_pieces()
    for layer, experts in tiers.layers.items():
        yield Piece(tiers.addresses(tiers.span(layer)).tobytes(), binding.buffer(experts.slots.at()))


async def _upload(uploader: Uploader, pieces: list[Piece], report: Callable[[Loading], None]) -> None:
    done, total = 0, sum(piece.nbytes for piece in pieces)

    def advance(nbytes: int) -> None:
        nonlocal done
        done += nbytes
        report(Loading("weights", done, total))

    advance(0)
    await uploader.upload(pieces, advance)
