"""The settings file, and llama.cpp's flags."""

import random
import re

import pytest

from strata import OptionError
from strata.cli.arguments import parse_serve, parse_tools
from strata.cli.flags import engine_options, reply_options
from strata.cli.main import serve_main
from tests.docs.manual import blocks

FILE = """\
# max-context is for all
max-context = 8192
port = 9000
api-key = ["one", "two"]
allowed_host = [
  "box.lan",
]

[models.small]
model = "files/small.gguf"
temp = 0.5
mtp = false

[models.qwen3.5]
model = "hf:o/m:Q8_0"
max_context = 4096
chat-template-file = "t.jinja"
"""


@pytest.fixture
def parse(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    (tmp_path / "strata").mkdir()

    def parse(text, flags="", key=None):
        (tmp_path / "strata/config.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return parse_serve(flags.split(), key, reads_file=True)

    return parse


def described(args):
    return [(each.model, engine_options(each), reply_options(each)) for each in (args, *args.others)]


def test_a_flag_wins_over_a_model_s_table_and_that_over_the_top(parse, tmp_path):
    folder = tmp_path / "strata"
    small = (
        f"{folder}/files/small.gguf",
        {"alias": "small", "max_context": 8192, "mtp": False},
        {"temperature": 0.5},
    )
    qwen = (
        "hf:o/m:Q8_0",
        {"alias": "qwen3.5", "max_context": 4096, "chat_template_file": f"{folder}/t.jinja"},
        {},
    )
    args = parse(FILE)
    assert (described(args), args.port, args.api_key) == ([small, qwen], 9000, ["one", "two"])
    assert (
        described(parse(FILE, "Qwen3.5")) == described(parse(f'model = "qwen3.5"\n{FILE}')) == [qwen, small]
    )
    args = parse(FILE, "own.gguf -c 99 --mmproj p.gguf --port 1", key="three")
    assert [(each.max_context, each.mmproj) for each in (args, *args.others)] == [
        (99, "p.gguf"),
        *[(99, None)] * 2,
    ]
    assert (args.model, args.port, args.api_key) == ("own.gguf", 1, ["three"])
    assert described(parse(FILE, "m.gguf --no-config")) == [("m.gguf", {}, {})]
    assert engine_options(parse(FILE, "m.gguf --tokens-file t")) == {}


def test_the_file_s_key_goes_only_to_the_file_s_server(parse):
    parse(FILE)
    own, other = (
        parse_tools(["launch", "codex", *more], reads_file=True) for more in ([], ["--url", "box:1/v1"])
    )
    assert (own.url, own.key, other.url, other.key) == ("http://127.0.0.1:9000", "one", "http://box:1", None)


@pytest.mark.parametrize(
    "saved",
    [
        FILE.encode("utf-8-sig"),
        FILE.replace("\n", "\r\n"),
        FILE.rstrip(),
        FILE.replace('"', "'").replace("\n", "  # é\n\t"),
        FILE.replace("8192", '"8192"').replace("qwen3.5", '"qwen3.5"'),
        f"version = 1\n{FILE}",
    ],
)
def test_as_people_save_it(parse, saved):
    assert described(parse(saved)) == described(parse(FILE))


@pytest.mark.parametrize(
    ("old", "new", "line", "words"),
    [
        ("max_context = 4096", "max_contxt = 4096", 16, "no such key; try max-context"),
        ("max_context = 4096", "max-context = -1", 16, "expected a whole number from 1"),
        ("max_context = 4096", "port = 1", 16, "for the whole server"),
        ("max_context = 4096", "ctx-size = 1\nmax-context = 2", 17, "set twice"),
        ("max-context = 8192", "max-context = true", 2, "must be an integer"),
        ("port = 9000", "port = 2024-01-01", 3, "expected a number"),
        ("port = 9000", "n-gpu-layers = 99", 3, "every layer runs on the card"),
        ("port = 9000", 'device = "rtx"', 3, "unknown device"),
        ("port = 9000", 'vision = "yes"', 3, "true or false"),
        ("port = 9000", "kv = int8", 3, "is not valid TOML"),
        ("port = 9000", 'model = "smal"', 3, "one of small, qwen3.5"),
        ("port = 9000", "version = 2", 3, "upgrade"),
        ('"box.lan",', '"box.lan:80",', 5, "without a port"),
        ('model = "hf:o/m:Q8_0"', 'modle = "hf:o/m"', 15, "try model"),
        ('model = "hf:o/m:Q8_0"', "", 14, "add model"),
        ("[models.small]", "[model.small]", 9, "expected a GGUF file"),
        ("qwen3.5", "SMALL", 14, "a name of its own"),
    ],
)
def test_a_slip_is_named_with_its_line(parse, old, new, line, words):
    with pytest.raises(OptionError) as caught:
        parse(FILE.replace(old, new).replace("\n", "\r\n"))
    assert re.search(rf"config\.toml.* line {line}\b", str(caught.value)) and words in str(caught.value)


def test_whatever_is_typed_is_read_or_refused_in_a_line(parse):
    dice, pieces = (
        random.Random(0),
        [*re.findall(r"\w+|\W", FILE), "[]", "{}", "inf", "nan", '"\\u0000"', "true"],
    )
    for _ in range(150):
        words = re.findall(r"\w+|\W", FILE)
        words[dice.randrange(len(words))] = dice.choice(pieces)
        try:
            assert parse("".join(words)).model
        except OptionError as error:
            assert "line " in str(error) or "end of document" in str(error)


def test_a_file_that_is_missing_or_not_text(parse, refused, tmp_path):
    assert "cannot read the settings file" in refused(serve_main, "--config", tmp_path / "none.toml")
    assert "is no settings file" in refused(serve_main, "--config", tmp_path)
    with pytest.raises(OptionError, match="not UTF-8"):
        parse(FILE.encode("utf-16"))


def test_the_manual_s_example(parse):
    (example,) = blocks("docs/settings.md", "toml")
    assert len(described(parse(example))) > 1


def test_llama_cpp_s_flags_mean_ours():
    theirs = "-hf o/m:Q8_0 -c 4096 -t 3 -np 2 --temp 0.5 -a name -ub 64 --repeat-penalty=1.1"
    ours = (
        "hf:o/m:Q8_0 --max-context 4096 --threads 3 --parallel 2 --temperature 0.5 --alias name --prefill 64"
    )
    assert parse_serve(theirs.split()) == parse_serve([*ours.split(), "--repetition-penalty", "1.1"])
    assert parse_serve(["-m", "m.gguf", "-c", "0", "-t", "-1"]) == parse_serve(["m.gguf"])
    with pytest.raises(OptionError, match=r"-ngl is llama\.cpp's flag: .* --vram-mib"):
        parse_serve(["m.gguf", "-ngl", "99"])
