"""llama.cpp's flags: ours where we have the same idea, and otherwise what to do here. No I/O."""

from collections.abc import Iterator, Sequence

from strata import OptionError

_SAME = {
    **dict.fromkeys(["-c", "--ctx-size"], "--max-context"),
    "-t": "--threads",
    "-np": "--parallel",
    "-a": "--alias",
    "--temp": "--temperature",
    "--repeat-penalty": "--repetition-penalty",
    **dict.fromkeys(["-ub", "--ubatch-size"], "--prefill"),
    "-mm": "--mmproj",
}
_MODEL, _HUB_MODEL = ("-m", "--model"), ("-hf", "-hfr", "--hf-repo")
_CHOSEN_FOR_YOU = {"--max-context": ("0",), "--threads": ("0", "-1"), "--parallel": ("-1",)}  # in llama.cpp

_ADVICE = {
    ("-ngl", "--gpu-layers", "--n-gpu-layers"): (
        "every layer runs on the card, and the experts that do not fit are streamed; leave it out, "
        "or give --vram-mib to take less of the card, or --device cpu"
    ),
    ("-cmoe", "--cpu-moe", "-ncmoe", "--n-cpu-moe", "-ot", "--override-tensor"): (
        "experts are placed by how often they are used; leave it out, or give --expert-cache or --cpu-share"
    ),
    ("-ctk", "-ctv", "--cache-type-k", "--cache-type-v"): "give --kv int8, k8v4 or q4_0",
    ("-ts", "--tensor-split", "-sm", "--split-mode"): "give --layer-split auto",
    ("-mg", "--main-gpu", "-dev"): "give --device gpu:N",
    ("-b", "--batch-size"): "give --prefill for the tokens of a prompt that are read at once",
    ("-md", "--model-draft"): "drafts come from a draft layer, not from a second model; give --mtp",
    ("-fa", "--flash-attn", "--jinja", "-cb", "--cont-batching"): "that is always on; leave it out",
    ("--mlock", "--no-mmap", "--mmap"): "weights are read, never mapped; leave it out, or give --ram-mib",
    ("-n", "--predict", "--n-predict"): "give max_tokens in a request",
    ("--embedding", "--embeddings", "--reranking", "--lora"): "Strata does not have this feature",
}


def translated(argv: Sequence[str]) -> list[str]:
    """Returns a command line in Strata's own words. Raises OptionError for a flag that has none."""
    return list(_words(iter(argv)))


def _words(argv: Iterator[str]) -> Iterator[str]:
    for word in argv:
        flag, has_value, value = word.partition("=")
        if advice := next((advice for flags, advice in _ADVICE.items() if flag in flags), None):
            raise OptionError(f"{flag} is llama.cpp's flag: {advice}")
        if word == "--":
            yield from (word, *argv)
        elif flag not in (*_SAME, *_MODEL, *_HUB_MODEL):
            yield word
        elif not (value := value if has_value else next(argv, "")):
            raise OptionError(f"{flag} needs a value")
        elif flag not in _SAME:
            yield f"hf:{value.removeprefix('hf:')}" if flag in _HUB_MODEL else value
        elif value not in _CHOSEN_FOR_YOU.get(_SAME[flag], ()):
            yield f"{_SAME[flag]}={value}"
