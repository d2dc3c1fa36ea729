"""The tokenizer on small vocabularies, against the two algorithms in their plainest form.

tests/verify compares it with llama.cpp on real ones.
"""

import itertools
import random

import pytest
from gguf import TokenType

from strata import ModelError
from strata.chat.tokenizer import Tokenizer
from strata.weights.gguf_files.model_file import open_model
from tests.support.vocabulary import byte_tokens, write_vocabulary

WIDE = "aab  é\n\t\0\x7f\xad你👍'1▁"


@pytest.fixture
def build(tmp_path):
    return lambda **keys: Tokenizer.from_model(open_model(write_vocabulary(tmp_path / "v.gguf", **keys)))


@pytest.fixture
def byte_level(build):
    def byte_level(extra, **keys):
        """`extra` maps the tokens that follow the bytes, from id 256, to their types."""
        types = [TokenType.NORMAL] * 256 + list(extra.values())
        keys = {"model": "gpt2", "pre": "gpt-2", "token_type": types} | keys
        return build(tokens=[*byte_tokens(), *extra], **keys)

    return byte_level


def sentencepiece_keys(scores):
    """Ids 0 to 2 are <unk>, <s> and </s>, then come the bytes, and from 259 the scored pieces."""
    types = [TokenType.UNKNOWN] + [TokenType.CONTROL] * 2 + [TokenType.BYTE] * 256
    return {
        "model": "llama",
        "tokens": ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *scores],
        "scores": [0.0] * 259 + list(scores.values()),
        "token_type": types + [TokenType.NORMAL] * len(scores),
    }


def encode(tokenizer, text, *, special=False, add_bos=False):
    return tokenizer.encode(text, special=special, add_bos=add_bos)


def texts(alphabet, chance):
    return ["".join(chance.choices(alphabet, k=chance.randint(1, 30))) for _ in range(200)]


def merged(text, rank):
    """Join the pair of lowest `rank(left, right)`, leftmost first, until no pair has a rank."""
    parts = list(text)
    while True:
        ranks = [(rank(*pair), index) for index, pair in enumerate(itertools.pairwise(parts))]
        if not (ranked := [each for each in ranks if each[0] is not None]):
            return parts
        index = min(ranked)[1]
        parts[index : index + 2] = [parts[index] + parts[index + 1]]


@pytest.mark.parametrize("seed", range(5))
def test_byte_level_merges_go_by_rank(byte_level, seed):
    chance = random.Random(seed)
    pieces, ranks = list("abc"), {}
    while len(ranks) < 30:
        left, right = chance.choice(pieces[:10]), chance.choice(pieces[:10])
        if left + right not in pieces:
            pieces.append(left + right)
            ranks[left, right] = len(ranks)
    tokenizer = byte_level(dict.fromkeys(pieces[3:], TokenType.NORMAL), merges=list(map(" ".join, ranks)))

    tokens = [*byte_tokens(), *pieces[3:]]
    for text in texts("abc", chance):
        assert [tokens[index] for index in encode(tokenizer, text)] == merged(text, lambda *p: ranks.get(p))


@pytest.mark.parametrize("seed", range(5))
def test_sentencepiece_merges_go_by_score_and_fall_back_to_bytes(build, seed):
    chance = random.Random(seed)
    longer = ["".join(each) for size in (2, 3, 4) for each in itertools.product("▁ab", repeat=size)]
    pieces = [*"▁ab", *chance.sample(longer, 60)]
    costs = dict(zip(pieces, chance.sample(range(100), len(pieces)), strict=True))
    tokenizer = build(**sentencepiece_keys({piece: -float(cost) for piece, cost in costs.items()}))

    for text in texts("aaabbb  é", chance):
        expected = []
        for part in merged(f" {text}".replace(" ", "▁"), lambda left, right: costs.get(left + right)):
            expected += [259 + pieces.index(part)] if part in costs else [3 + byte for byte in part.encode()]
        assert encode(tokenizer, text) == expected
        assert tokenizer.decode(expected) == f" {text}"


def test_sentencepiece_starts_with_bos_and_a_space_unless_the_file_says_not(build):
    keys = sentencepiece_keys({"▁": -1.0, "a": -2.0, "▁a": -3.0})
    assert encode(build(**keys), "a</s>a", special=True, add_bos=True) == [1, 261, 2, 261]
    assert encode(build(**keys), "", add_bos=True) == [1]
    assert encode(build(**keys, add_space_prefix=False, add_bos_token=False), "a", add_bos=True) == [260]


def test_any_text_survives_a_round_trip(tokenizer):
    for text in texts(WIDE, random.Random(0)):
        assert tokenizer.decode(encode(tokenizer, text)) == text
    assert [tokenizer.piece(byte) for byte in range(256)] == [bytes([byte]) for byte in range(256)]
    assert tokenizer.decode(encode(tokenizer, "a\ud800b")) == "a\ufffdb"


@pytest.mark.parametrize(
    ("pre", "words"), [("gpt-2", ["1111"]), ("llama-bpe", ["111", "1"]), ("qwen2", ["1", "1", "1", "1"])]
)
def test_no_merge_crosses_the_pre_tokenizer_s_cuts(byte_level, pre, words):
    extra = dict.fromkeys(["11", "111", "1111"], TokenType.NORMAL)
    tokenizer = byte_level(extra, pre=pre, merges=["1 1", "11 11", "11 1"])
    assert [tokenizer.decode([token]) for token in encode(tokenizer, "1111")] == words


def test_control_tokens_need_permission_and_user_defined_ones_do_not(byte_level):
    tokenizer = byte_level(
        {"<c>": TokenType.CONTROL, "<c>x": TokenType.CONTROL, "<u>": TokenType.USER_DEFINED}
    )
    assert encode(tokenizer, "<c><c>x<u>", special=True) == [256, 257, 258]
    assert encode(tokenizer, "<c><u>") == [*b"<c>", 258]
    assert tokenizer.decode([256, 258, 259, -1]) == "<u>"


def test_bos_is_never_doubled(byte_level):
    tokenizer = byte_level({"<s>": TokenType.CONTROL}, bos_token_id=256, add_bos_token=True)
    for text in ("a", "<s>a"):
        assert encode(tokenizer, text, special=True, add_bos=True) == [256, ord("a")]


def test_a_turn_s_end_stops_generation_even_if_the_file_does_not_name_it(byte_level):
    extra = {"<stop>": TokenType.CONTROL, "<|im_start|>": TokenType.CONTROL, "<|im_end|>": TokenType.NORMAL}
    assert byte_level(extra, eos_token_id=256).stop_ids == {256, 258}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"model": "bert"}, "has the tokenizer 'bert'; Strata knows gpt2, llama, gemma4"),
        ({"pre": "other"}, "has the pre-tokenizer 'other'; Strata knows gpt-2"),
        ({"token_type": [1]}, "token_type must hold a number for each token"),
        ({"merges": [1]}, "merges must be a list of strings"),
    ],
)
def test_an_unusable_tokenizer_names_the_file(byte_level, keys, message):
    with pytest.raises(ModelError, match=f"v.gguf.*{message}"):
        byte_level({}, **keys)


def test_qwen35_composes_accents_between_whole_tokens(byte_level):
    tokenizer = byte_level({"<think>": TokenType.USER_DEFINED}, pre="qwen35")
    # Composing first would turn the token's last character and the stroke into "≯".
    assert encode(tokenizer, "e\u0301<think>\u0338") == [*"\u00e9".encode(), 256, *"\u0338".encode()]
    assert encode(byte_level({}, pre="qwen2"), "e\u0301") == [*"e\u0301".encode()]


def test_qwen35_stops_only_at_the_end_of_a_text_or_a_turn(byte_level):
    controls = ("<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|file_sep|>")
    extra = dict.fromkeys(controls, TokenType.CONTROL) | {"</s>": TokenType.NORMAL}
    tokenizer = byte_level(extra, pre="qwen35", eos_token_id=258)
    assert tokenizer.stop_ids == {256, 258}
    assert tokenizer.piece(260) == b"</s>"


@pytest.mark.parametrize(
    ("pre", "stops", "others"),
    [
        ("gpt-4o", ["<|return|>", "<|call|>"], ["<|end|>"]),
        ("gpt-4o", ["<|end|>"], []),
        ("gpt-2", ["<turn|>", "<|tool_response>", "<eos>"], ["</s>"]),
        ("glm4", ["<|endoftext|>", "<|user|>", "<|observation|>"], ["<|assistant|>"]),
    ],
)
def test_each_family_s_stop_tokens(byte_level, pre, stops, others):
    tokenizer = byte_level(dict.fromkeys([*stops, *others], TokenType.CONTROL), pre=pre)
    assert tokenizer.stop_ids == set(range(256, 256 + len(stops)))


def test_gemma_s_merges_are_listed_and_stay_within_a_line(build):
    keys = sentencepiece_keys(dict.fromkeys(["a", "▁", "\n", "▁a", "\n\n", "a\n"], 0.0))
    tokenizer = build(**keys | {"model": "gemma4", "merges": ["a \n", "▁ a", "\n \n"]})
    assert encode(tokenizer, "a a\n\nb") == [259, 262, 263, 3 + ord("b")]
    assert tokenizer.decode([259, 262, 263]) == "a a\n\n"
