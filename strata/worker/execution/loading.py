"""Allocates a plan's expert tiers, and puts a model's weights in place."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import numpy.typing as npt

from strata.experts.batches import Piece, pieces_of
from strata.experts.disk_loader import DiskLoader
from strata.experts.placement import Placement
from strata.experts.prompt_stream import PromptStreamer
from strata.experts.read_ahead import ReadAheadPolicy
from strata.experts.sizing import layer_sizes
from strata.experts.store import ExpertStore, ExpertTables
from strata.experts.tiers import ExpertMover, Tiers
from strata.experts.upload import Uploader
from strata.models.architecture import Architecture, trunk_experts
from strata.models.description import ModelDescription
from strata.ops.binding import Binding
from strata.ops.kernels import Kernels
from strata.ops.memory_check import check_memory
from strata.ops.program import Region
from strata.ops.weights import Vector
from strata.weights.direct import DirectReader
from strata.weights.gguf_files.model_file import read_floats
from strata.worker.launch import WorkerLaunch
from strata.worker.messages import Loading
from strata.worker.planning.plan import Plan
from strata.ze.device import Device
from strata.ze.memory import Buffer


async def load_weights(
    model: Architecture,
    launch: WorkerLaunch,
    plan: Plan,
    device: Device,
    kernels: Kernels,
    binding: Binding,
    reader: DirectReader,
    uploader: Uploader,
    cpu: Kernels,
    report: Callable[[Loading], None],
) -> ExpertStore:
    """Fills the device and the mirror, and returns the store that looks after the experts from then on.

    `cpu` packs whatever goes into the mirror or comes from disk in decode. It is `kernels` if none does.
    """

    def buffers(slots: Mapping[int, Sequence[Region]]) -> dict[int, list[Buffer]]:
        return {size: [binding.buffer(region) for region in regions] for size, regions in slots.items()}

    layers, adapt_every = model.description.experts, launch.options.adapt_every
    placement = Placement(
        layer_sizes(layers), plan.pools, _own_ranking(model, launch), frozen=not adapt_every
    )
    tiers = Tiers(device, layers, placement, plan.pools, buffers(plan.lent), plan.arena_bytes)
    if not kernels.target.cpu:
        await check_memory(device, kernels, launch.window_timeout)
    programs, timeout = plan.programs, launch.window_timeout
    to_mirror = uploader
    if cpu is not kernels and plan.mirror_slots:
        to_mirror = Uploader(cpu.device, cpu, reader, timeout)
        for allocation in tiers.mirror.allocations:
            cpu.device.share(allocation)
    for vector, copy in programs.handover.biases.items() if programs.handover else ():
        binding.view(copy.at())[:] = _floats_of(vector)
    mirrored = list(tiers.first_pieces(placement.mirror))
    await _upload([(uploader, list(_first_pieces(model, binding, tiers))), (to_mirror, mirrored)], report)

    streamer = None
    if plan.prompt_buffers:
        areas = [buffers(area) for area in plan.prompt_buffers.areas]
        streamer = PromptStreamer(device, uploader, tiers, areas, list(trunk_experts(model)), timeout)
    tables = ExpertTables(
        addresses=np.frombuffer(binding.view(programs.places.at()), np.uint64)[: plan.experts],
        homes=np.frombuffer(binding.view(programs.homes.at()), np.uint64)[: plan.experts],
        tallies=np.frombuffer(binding.view(programs.tallies.at()), np.uint32)[: plan.experts],
    )
    loader = DiskLoader(device, cpu, reader, layers, timeout) if programs.from_disk else None
    mover, draft_layer = ExpertMover(device.copy, tiers, timeout), model.draft.number if model.draft else None
    return ExpertStore(tiers, tables, loader, streamer, mover, adapt_every, ReadAheadPolicy(), draft_layer)


def dense_pieces(weights: ModelDescription, binding: Binding) -> Iterator[Piece]:
    """Yields the uploads of a description's vectors and matrices."""
    for vector in weights.vectors:
        yield Piece(_floats_of(vector), binding.buffer(vector.storage.at()))
    for matrix in weights.matrices:
        yield from pieces_of(matrix, binding.buffer(matrix.storage.at()))


def _floats_of(vector: Vector) -> bytes:
    return b"".join(read_floats(tensor).reshape(-1, vector.taps).T.tobytes() for tensor in vector.tensors)


def _own_ranking(model: Architecture, launch: WorkerLaunch) -> npt.NDArray[np.uint32]:
    """Returns the launch's ranking of all experts, narrowed to this stage's and in its numbers."""
    layers, ranking = model.description.experts, np.frombuffer(launch.ranking, "<u4")
    if launch.stage and layers:  # the layers that have experts all have as many
        first = model.routed_layers_before * layers[0].count
        end = first + len(trunk_experts(model)) * layers[0].count
        ranking = ranking[(ranking >= first) & (ranking < end)] - first
    if model.draft and layers and len(ranking):  # no profile ranks its experts, so they are spread evenly
        trunk, count = sum(experts.count for experts in layers[:-1]), layers[-1].count
        ranks = np.arange(count) * trunk // count
        ranks = ranks[ranks < len(ranking)]
        ranking = np.insert(ranking, ranks, trunk + np.arange(len(ranks)))
    return ranking


def _first_pieces(model: Architecture, binding: Binding, tiers: Tiers) -> Iterator[Piece]:
    """Yields all that the device starts with: constants, dense weights, experts and their addresses."""
    yield from (Piece(data, buffer) for data, buffer in binding.contents())
    yield from dense_pieces(model.description, binding)
    yield from tiers.first_pieces(tiers.placement.card)
    for layer, experts in tiers.layers.items():
        yield Piece(tiers.addresses(tiers.experts_of(layer)).tobytes(), binding.buffer(experts.slots.at()))


async def _upload(loads: Sequence[tuple[Uploader, list[Piece]]], report: Callable[[Loading], None]) -> None:
    """Has each uploader carry its pieces, and reports the progress of all as one."""
    done, total = 0, sum(piece.nbytes for _, pieces in loads for piece in pieces)

    def advance(nbytes: int) -> None:
        nonlocal done
        done += nbytes
        report(Loading("weights", done, total))

    advance(0)
    for uploader, pieces in loads:
        await uploader.upload(pieces, advance)
