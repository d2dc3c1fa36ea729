"""The kernel manifest: that it describes the modules that were built, and that launches are held to it."""

import numpy as np
import pytest

from strata._paths import SPIRV_DIR
from strata.bridge.reflect import Reflection
from strata.ops import records
from strata.ops.builder import ProgramBuilder, given
from strata.ops.catalogue import WEIGHT_TYPES, Target
from strata.ops.kernels import read_built
from strata.ops.manifest import MANIFEST, parse_manifest
from strata.worker import messages
from tools.kernels import build_kernels


def test_no_module_is_older_than_its_sources():
    assert [module.name for module in build_kernels.stale()] == [], "run `make kernels`"


def test_the_catalogue_lists_the_types_that_were_built():
    for shape in ("cpu", "gpu"):
        built = {path.name.split(".")[1].upper() for path in SPIRV_DIR.glob(f"matmul.*.{shape}.spv")}
        assert built == set(WEIGHT_TYPES)


@pytest.mark.parametrize("source", MANIFEST.sources)
def test_the_manifest_agrees_with_the_spirv(source):
    """One weight type of each kind of decoder stands for all."""
    for module in build_kernels.modules():
        if module.source.name != source or (module.decoder and module.decoder.stem not in ("f16", "iq3_s")):
            continue
        declared = MANIFEST.sources[source].targets[module.target]
        reflection = Reflection(read_built(module.name))
        assert declared.kernels.keys() == reflection.kernels.keys()
        for name, signature in reflection.kernels.items():
            kernel = declared.kernels[name]
            if module.target != "cpu":  # whose SPIR-V holds no code
                assert kernel.indirect == signature.follows_addresses, name
            assert kernel.work_group_size == (signature.group_size and signature.group_size[0])
            assert [each.role != "value" for each in kernel.arguments] == [
                each.pointer for each in signature.parameters
            ]


def test_a_fallback_is_plain_and_runs_on_every_gpu():
    for source in MANIFEST.sources.values():
        for name in source.fallback:
            assert not MANIFEST.sources[name].fallback
            assert Target("gpu", 32).trusts(name)


@pytest.mark.parametrize("name", ["Row", "Scored", "Pick", "Choice", "Chain"])
def test_the_hosts_records_have_the_layout_of_the_kernels_structs(name):
    types = {"uint": "<u4", "float": "<f4", "Scored": records.SCORED}
    fields = {}
    for field in MANIFEST.structs[name].fields:
        kind, _, length = field.type.rstrip("]").partition("[")
        fields[field.name] = np.dtype((types[kind], (int(length),)) if length else types[kind]), field.offset
    if name == "Pick":  # the host writes both halves of the seed at once
        (_, low), (_, high) = fields.pop("seed_low"), fields.pop("seed_high")
        assert high == low + 4
        fields["seed"] = np.dtype("<u8"), low
    record = getattr(records, name.upper())
    assert (dict(record.fields), record.itemsize) == (fields, MANIFEST.structs[name].nbytes)


def test_a_job_has_two_words_before_its_pairs_as_routing_assumes():
    assert [(field.name, field.offset) for field in MANIFEST.structs["Job"].fields] == [
        ("expert", 0),
        ("count", 4),
        ("pairs", 8),
    ]


def test_the_engine_plans_with_the_kernels_page_and_decode_window():
    assert (messages.PAGE_TOKENS, messages.MAX_DECODE_ROWS) == (records.PAGE, records.JOB_ROWS)


def test_nvidias_choices_come_from_its_target_headers():
    arc, nvidia = Target("gpu", 32, 16), Target("gpu", 132, 16, ptx=True)
    for source, name in ("route", "UNGROUPED_SPARSENESS"), ("matmul_xmx", "READS_INTERLEAVED"):
        assert arc.exported(source, name) != nvidia.exported(source, name)
        setters = [path for path in build_kernels.SOURCES.glob("*/*") if path.suffix in (".h", ".cl")]
        setters = [path.name for path in setters if f"#define {name} " in path.read_text()]
        assert setters and all(each.startswith(("target_", "tile_")) for each in setters)


def test_a_manifest_of_another_version_is_refused():
    with pytest.raises(RuntimeError, match=r"version 2.*make kernels"):
        parse_manifest(b'{"version": 2}')


CARD = Target("gpu", 32)
MEMORY = given([0], "<u4")
EMBED = {
    "output": given([0.0]),
    "matrix": MEMORY,
    "rows": None,
    "images": None,
    "live": MEMORY,
    "blocks": 3,
    "gain": 1.0,
}


def launch_embed(arguments):
    builder = ProgramBuilder(CARD, 1, MEMORY)
    builder.launch(CARD.kernel("embed", "embed", "F16"), [5], **arguments)
    return builder.commands[0]


def test_arguments_are_put_in_the_kernels_order():
    launch = launch_embed(dict(reversed(EMBED.items())))
    assert (launch.writes, launch.reads, launch.numbers) == (
        (EMBED["output"],),
        (MEMORY, None, None, MEMORY),
        (3, 1.0),
    )
    assert (launch.grid, launch.work_group_size) == ((5, 1, 1), 128)


@pytest.mark.parametrize(
    ("blocks", "gain"), [(True, 2), (np.int64(1), np.float32(2)), (np.uint32(1), np.int32(2))]
)
def test_a_number_takes_the_type_of_its_parameter(blocks, gain):
    numbers = launch_embed(EMBED | {"blocks": blocks, "gain": gain}).numbers
    assert [(type(number), number) for number in numbers] == [(int, 1), (float, 2.0)]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"blocks": 3.0}, "blocks of embed.f16/embed is a uint"),
        ({"blocks": -1}, "is a uint"),
        ({"blocks": None}, "is a uint"),
        ({"gain": MEMORY}, "is a float"),
        ({"matrix": 0}, "is a uchar"),
        ({"scale": 1.0}, "has no argument scale"),
        ({"work_group_size": 32}, "has work-groups of 128, not 32"),
    ],
)
def test_a_wrong_argument_is_refused(change, message):
    with pytest.raises(TypeError, match=message):
        launch_embed(EMBED | change)


def test_a_missing_argument_is_refused():
    with pytest.raises(TypeError, match="needs the argument gain"):
        launch_embed({name: value for name, value in EMBED.items() if name != "gain"})


def test_a_kernel_is_named_with_exactly_its_constants_and_only_where_it_is_built():
    assert CARD.kernel("rotary", "rotate", VALUE_BITS=4, KEY_BITS=8).constants == (8, 4)
    with pytest.raises(TypeError, match="has the constants"):
        CARD.kernel("rotary", "rotate", KEY_BITS=8)
    with pytest.raises(TypeError, match="has no kernel"):
        CARD.kernel("route", "sort")
    with pytest.raises(TypeError, match="not built for this device"):
        CARD.kernel("matmul_xmx", "matmul", "F16")
    with pytest.raises(TypeError, match="needs a work-group size"):
        CARD.kernel("matmul", "matmul", "F16", ROWS=1).work_group_size()
