"""Expert passes for a device that does not hold every expert. See spirv/experts/fetch.cl.

A kernel fetches those that lie in the mirror, and a `Handover` lets the CPU compute a share of them there.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from strata.ops.builder import Activations, Mixed, ProgramBuilder
from strata.ops.catalogue import Target
from strata.ops.manifest import Arguments, exported
from strata.ops.matmul import decode_form
from strata.ops.program import (
    Command,
    Copy,
    ExpertPass,
    Kind,
    Launch,
    Mailbox,
    Region,
    Signal,
    Storage,
    without_unread,
)
from strata.ops.records import JOB_ROWS, ROUNDED_SUBBLOCK_BYTES, SUBBLOCK, TILE
from strata.ops.routing import group, through_experts
from strata.ops.weights import Experts

IN_MIRROR = exported("fetch", "IN_MIRROR")  # the bit of an address that marks the mirror
HAS_HOME = exported("fetch", "HAS_HOME")  # and the one for an expert that a slot on the card awaits
UNUSED = exported("fetch", "REPEATED")  # the source of a pair that has nothing to fetch
_WORK_GROUPS = 8  # that copy one expert: enough loads in flight to fill a link, and room left for the hits


class MissCounts(NamedTuple):
    """How many distinct experts of a layer each path takes, as the card tells the host: four uint32."""

    hits: int
    link: int
    cpu: int
    absent: int  # they have no address


class Telling(NamedTuple):
    """The host memory in which a pass tells the host of its experts, before a Signal."""

    counts: Region  # a MissCounts
    ids: Region


class Handover:
    """The memory through which a card leaves a share of each layer's misses to the CPU."""

    def __init__(self, layers: Sequence[Experts], chosen: int, ids: Region, live: Region, rows: int) -> None:
        """It serves windows of up to so many `rows`. `ids` and `live` are in host memory."""
        self._chosen, self._ids, self._live = chosen, ids, live
        width, pairs = layers[0].gate_up.slabs[0].columns, rows * chosen
        floats, rounded = (
            Storage("input for the CPU", rows * width // SUBBLOCK * subblock_bytes, Kind.HOST).at()
            for subblock_bytes in (4 * SUBBLOCK, ROUNDED_SUBBLOCK_BYTES)
        )
        self.input = Activations(floats, width, width, rounded=rounded)
        self.results = Storage("results of the CPU", 4 * pairs * layers[0].down.tiles * TILE, Kind.HOST)
        # The address of each chosen expert if it is the CPU's, or else 0; and which pairs have such a one.
        self.addresses = Storage("experts for the CPU", 8 * max(each.count for each in layers), Kind.HOST)
        self._on_cpu = Storage("pairs of the CPU", 4 * pairs, Kind.STATE)
        self.marked_pairs = Storage("pairs of the CPU in a prompt", 4 * pairs, Kind.HOST)  # by the host
        # The CPU's own programs hold gate and up in float32, and their product in 8 bits.
        self.cpu_scratch_bytes = 5 * pairs * layers[0].gate_up.tiles * TILE
        # The CPU's copies of the biases of gate and up.
        self.biases = {
            vector: Storage(f"{vector.storage.name} for the CPU", vector.storage.nbytes, Kind.HOST)
            for experts in layers
            for vector in experts.biases[:2]
        }
        sizes = sorted({experts.slot_bytes for experts in layers})
        tables = {
            _table_name(rows, size): 4 * (rows * chosen + 1)
            for rows in range(1, JOB_ROWS + 1)
            for size in sizes
        }
        self.splits = Mailbox("splits of misses", **tables)

    def link_counts(self, rows: int, slot_bytes: int) -> Region:
        """Returns where the host says how many of 0, 1, 2... misses cross the link, in a shape of `rows`."""
        return self.splits.host(_table_name(rows, slot_bytes))

    def locate_arguments(self, rows: int, slot_bytes: int) -> Arguments:
        return {
            "cpu_addresses": self.addresses.at(),
            "on_cpu": self._on_cpu.at(),
            "link_counts": self.splits.device(_table_name(rows, slot_bytes)),
        }

    def around(
        self, builder: ProgramBuilder, needs: ExpertPass, mixed: Mixed, experts: Experts
    ) -> ExpertPass:
        """Returns a decode step's pass, between giving the CPU its input and collecting its results."""
        collect = self.collecting(builder, mixed, self._on_cpu.at())
        return replace(needs, launches=(*self.giving(mixed, experts), *needs.launches), collection=(collect,))

    def giving(self, mixed: Mixed, experts: Experts) -> list[Copy]:
        """Returns the copies of the experts' input to the host, in each form that the CPU reads."""
        forms = {decode_form(mixed.x, run): decode_form(self.input, run) for run in experts.gate_up.runs}
        giving = []
        for source, target in forms.items():
            assert source and target
            giving.append(Copy(replace(target, nbytes=source.nbytes), source))
        return giving

    def collecting(self, builder: ProgramBuilder, mixed: Mixed, on_cpu: Region) -> Launch:
        """Returns the launch that takes the CPU's results, for the pairs that `on_cpu` marks."""
        arguments: Arguments = {
            "results": mixed.y.floats,
            "source": self.results.at(),
            "on_cpu": on_cpu,
            "live": builder.live,
            "chosen": self._chosen,
            "row_bytes": 4 * mixed.y.stride,
        }
        kernel = builder.target.kernel("fetch", "collect")
        return Launch.of(kernel, [builder.rows * self._chosen], arguments, moved=0)

    def on_cpu(self, target: Target, rows: int, experts: Experts) -> list[Command]:
        """Returns the CPU's program for one layer, which computes the experts that `addresses` names."""
        builder = ProgramBuilder(target, rows, self._live)
        jobs = group(builder, self._ids, experts.count, self._chosen, self.addresses.at())
        biases = [self.biases[vector].at() for vector in experts.biases[:2]]
        y = through_experts(builder, self.input, experts, jobs, biases).floats
        *earlier, down = builder.commands
        assert isinstance(down, Launch)
        writes = tuple(self.results.at(0, y.nbytes) if region == y else region for region in down.writes)
        return without_unread([*earlier, replace(down, writes=writes)])


class Waves:
    """The memory through which the host has a short prompt's experts computed, a few at a time.

    For each wave it writes a table of `addresses` with those that are on the device, and the `ids` and the
    `sources` in the mirror of those to be fetched into the spare slots. A source of UNUSED leaves a slot
    alone.
    """

    def __init__(self, layers: Sequence[Experts], size: int) -> None:
        self.size = size  # the spare slots
        most = max(experts.count for experts in layers)
        self.mailbox = Mailbox("wave", size=4, ids=4 * size, sources=8 * size, addresses=8 * most)
        self.spare_slots: dict[tuple[int, int], Region] = {}  # by the rows of a shape, and the layer

    def around(self, builder: ProgramBuilder, needs: ExpertPass, experts: Experts) -> ExpertPass:
        """Returns a pass that computes one wave."""
        field = self.mailbox.device
        spare = builder.scratch("fetched", self.size * experts.slot_bytes)
        self.spare_slots[builder.rows, experts.layer] = spare
        addresses = replace(field("addresses"), nbytes=needs.slots.nbytes)
        arguments: Arguments = {
            "spare_slots": spare,
            "misses": builder.scratch("experts fetched", needs.slots.nbytes),
            "slots": needs.slots,
            "hits": addresses,
            **dict.fromkeys(("addresses", "homes")),
            "sources": field("sources"),
            "ids": field("ids"),
            "live": field("size"),
            "chosen": 1,
            "slot_bytes": experts.slot_bytes,
        }
        fetch = Launch.of(
            builder.target.kernel("fetch", "fetch"), [_WORK_GROUPS, self.size], arguments, moved=0
        )
        return replace(
            needs, launches=(self.mailbox.copy(), Copy(needs.slots, addresses), fetch, *needs.launches)
        )


def _table_name(rows: int, slot_bytes: int) -> str:
    return f"{rows} rows, {slot_bytes} bytes"


def told(needs: ExpertPass, addresses: Region) -> ExpertPass:
    """Returns a prompt's pass, reading the addresses that the host has written. All must be on the device."""
    return replace(needs, launches=(Copy(needs.slots, addresses), *needs.launches))


def locating(
    builder: ProgramBuilder,
    needs: ExpertPass,
    addresses: Region,
    homes: Region,
    slot_bytes: int,
    *,
    has_mirror: bool = True,
    telling: Telling | None = None,
    handover: Handover | None = None,
) -> ExpertPass:
    """Returns a decode step's pass for a table of `addresses`, of which some may be 0 or in the mirror.

    A kernel fetches the latter, but for the CPU's share. Gate and up of the hits run meanwhile. One that
    is marked HAS_HOME is fetched into the slot that `homes` names, and has that address from then on.
    """
    pairs, target = builder.rows * needs.chosen, builder.target
    hits = builder.scratch("experts at hand", needs.slots.nbytes) if has_mirror else needs.slots
    sources = builder.scratch("fetches", 8 * pairs)
    routed: Arguments = {
        "hits": hits,
        "sources": sources,
        "addresses": addresses,
        "ids": needs.ids,
        "live": builder.live,
        "chosen": needs.chosen,
    }
    arguments: Arguments = {
        "counts": telling and telling.counts,
        "told_ids": telling and telling.ids,
        **dict.fromkeys(("cpu_addresses", "on_cpu", "link_counts")),
        **(handover.locate_arguments(builder.rows, slot_bytes) if handover else {}),
    }
    opening: list[Launch | Signal] = [
        Launch.of(target.kernel("fetch", "locate"), [1], routed | arguments, moved=0)
    ]
    if telling:
        opening.append(Signal())
    if not has_mirror:
        return replace(needs, launches=(*opening, *needs.launches))

    misses = builder.scratch("experts fetched", needs.slots.nbytes)
    arguments = {
        "spare_slots": builder.scratch("fetched", pairs * slot_bytes),
        "misses": misses,
        "slots": needs.slots,
        "homes": homes,
        "slot_bytes": slot_bytes,
    }
    # Only the host's counts tell how many bytes it moves.
    fetch = Launch.of(target.kernel("fetch", "fetch"), [_WORK_GROUPS, pairs], routed | arguments, moved=0)

    def reading(table: Region, launch: Launch) -> Launch:
        return replace(launch, reads=tuple(table if read == needs.slots else read for read in launch.reads))

    *gated, down = (launch for launch in needs.launches if isinstance(launch, Launch))
    early = [reading(hits, launch) for launch in gated if needs.slots in launch.reads]
    late = [reading(misses, launch) for launch in gated]
    return replace(needs, launches=(*opening, fetch, *early, *late, down))
