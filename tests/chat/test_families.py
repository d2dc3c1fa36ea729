"""What is particular to the formats of gpt-oss, Gemma 4, GLM and MiniMax."""

import functools

import numpy as np
import pytest

from strata import ModelError, Tool
from strata.engine.requests.validation import RequestValidator
from tests.support import histories
from tests.support.replies import TEXT, WRITE, after_text, parse, written
from tests.support.scripted_chat import HI, ForbiddenError, ScriptedChat

CALL = ("write", {"path": "a", "text": "hi"})
ARGUMENTS = '{"path": "a", "text": "hi"}'
NEXT = "<|end|><|start|>assistant"
THOUGHT, FINAL = f"<|channel|>analysis<|message|>Plan.{NEXT}", "<|channel|>final<|message|>"
GLM, GEMMA, MINIMAX = ("".join(written(dialect, [CALL])) for dialect in ("glm-lines", "gemma", "minimax"))


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    return functools.cache(functools.partial(ScriptedChat.of, tmp_path_factory.mktemp("families")))


@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>commentary to=functions.write <|constrain|>json<|message|>",
        " to=functions.write<|channel|>commentary json<|message|>",
        "<|channel|>analysis to=functions.write code<|message|>",
        "<|channel|>commentary to=functions.write<|channel|>commentary<|message|>",
        "<|channel|>commentary to=write<|message|>",
        "<|channel|>commentary <|constrain|>functions.write<|message|>",
        "<|channel|>commentary to=functions.write json",
    ],
)
def test_harmony_s_headers(header):
    assert parse(THOUGHT + header + ARGUMENTS, dialect="harmony") == [("thought", "Plan."), CALL]


@pytest.mark.parametrize(
    ("text", "content"),
    [
        (f"{FINAL}Yes.", "Yes."),
        (f"{FINAL}Yes.<|end|>", "Yes."),
        ("Yes.", "Yes."),
        ("finally, yes.", "finally, yes."),
        ("<|channel|>finalYes.", "Yes."),
        (f"<|channel|>commentary<|message|>Well.{NEXT}{FINAL}Yes.", "Well.\n\nYes."),
        (FINAL + (quoted := f"So: {NEXT} to=functions.write<|channel|>commentary<|message|>{{}}"), quoted),
        (unknown := "<|channel|>commentary to=browser.open<|message|>{}", unknown),
    ],
)
def test_harmony_s_answers(text, content):
    assert parse(THOUGHT + text, dialect="harmony") == [("thought", "Plan."), ("content", content)]


def test_harmony_thinks_before_a_schema_and_within_a_budget(chat):
    outcome = chat("harmony").say(f"Plan.{NEXT}{FINAL}12", json_schema={"type": "integer"})
    assert (outcome.reasoning, outcome.text) == ("Plan.", "12")
    with pytest.raises(ForbiddenError):
        chat("harmony").say(f"Plan.{NEXT}{FINAL}twelve", json_schema={"type": "integer"})
    assert chat("harmony").babble(0, reasoning_budget=5, json_schema={"const": "done"}).text == '"done"'


@pytest.mark.parametrize(("effort", "thinking"), [(None, f"Plan.{NEXT}"), ("none", "")])
def test_harmony_cannot_call_a_tool_that_is_forbidden(chat, effort, thinking):
    options = {"tools": [WRITE], "tool_choice": "none", "reasoning_effort": effort}
    assert chat("harmony").say(f"{thinking}{FINAL}Yes.", **options).text == "Yes."
    for header in "<|channel|>commentary to=functions.write", " to=functions.write<|channel|>commentary":
        with pytest.raises(ForbiddenError):
            chat("harmony").say(f"{thinking}{header}<|message|>{ARGUMENTS}", **options)


@pytest.mark.parametrize(
    ("dialect", "options", "ending"),
    [
        ("harmony", {}, "hi<|end|><|start|>assistant"),
        ("harmony", {"reasoning_effort": "none"}, f"assistant<|channel|>analysis<|message|>{NEXT}"),
        ("harmony", {"reply_start": "It"}, f"{NEXT}{FINAL}It"),
        ("gemma", {}, "assistant\n<|channel>thought\n<channel|>"),
        ("gemma", {"reasoning_effort": "high"}, "assistant\n<|channel>thought\n"),
        ("glm-lines", {}, "assistant\n\n<think>"),
        ("glm", {}, "assistant\n<think>"),
        ("minimax", {"reasoning_effort": "none"}, "<think>\n\n</think>\n\n"),
    ],
)
def test_how_a_prompt_ends(chat, dialect, options, ending):
    assert chat(dialect).prompt(HI, **options).replace("«", "").replace("»", "").endswith(ending)


def test_harmony_s_messages_are_places_to_save_a_ring(chat):
    request = chat("harmony").prepare().request
    assert [request.prompt.ids[at - 1] for at in request.turns] == [
        chat("harmony").tokenizer.controls["<|end|>"]
    ] * 2


@pytest.mark.parametrize("dialect", ["harmony", "gemma"])
def test_a_history_keeps_its_order(chat, dialect):
    """Text stays before its calls, and in Harmony each call is followed by its result."""
    messages, texts = histories.history("suCtPttu")
    prompt = chat(dialect).prompt(messages, tools=histories.TOOLS)
    order = [0, 1, 2, 3, 4, 5, 7, 6, 8, 9] if dialect == "harmony" else range(10)
    assert sorted(texts, key=prompt.index) == [texts[index] for index in order]


@pytest.mark.parametrize(
    ("dialect", "text"),
    [
        ("glm-lines", GLM.replace("\n", "")),
        ("glm-lines", GLM.replace("hi</arg_value>", "hi")),
        ("glm-lines", GLM.replace("a</arg_value>", "a")),
        ("glm-lines", GLM.replace("<arg_value>", "")),
        ("glm-lines", GLM.replace("</arg_key>", "")),
        ("glm-lines", GLM.replace("</tool_call>", "")),
        ("glm-lines", GLM.replace("<tool_call>", "")),
        ("glm", f"<tool_call>write\n{ARGUMENTS}</tool_call>"),
        ("glm", f'<tool_call>{{"name": "write", "arguments": {ARGUMENTS}}}</tool_call>'),
        ("minimax", MINIMAX.replace("</parameter>", "")),
        ("minimax", MINIMAX.replace("</invoke>\n", "")),
        ("minimax", MINIMAX.replace("<minimax:tool_call>\n", "")),
        ("minimax", MINIMAX.replace('"', "")),
        ("gemma", GEMMA.replace('<|"|>', '"')),
        ("gemma", GEMMA.replace('<|"|>', "")),
        ("gemma", GEMMA.replace("path:", '<|"|>path<|"|>: ')),
        ("gemma", GEMMA.replace("}", "")),
        ("gemma", GEMMA.replace("<|tool_call>", "")),
        ("gemma", GEMMA.replace("<tool_call|>", "")),
    ],
)
def test_a_slip_whose_meaning_is_plain_is_repaired(dialect, text):
    assert parse(text, dialect=dialect) == [CALL]


@pytest.mark.parametrize("dialect", ["glm", "glm-lines", "minimax", "gemma", "harmony"])
@pytest.mark.parametrize("text", ["", "\n", "\n a\n\n", " ", "}", "a\r\n"])
def test_a_value_keeps_the_space_at_its_ends(dialect, text):
    call = ("write", {"text": text, "path": text})
    assert parse(after_text(dialect, "So.", [call]), dialect=dialect, tools=[WRITE]) == [
        ("content", "So."),
        call,
    ]


def test_gemma_s_values_of_every_type(chat):
    arguments = {"a": [1, -2.5e3, True, None, {"b c": 'x"\\\n', "d": []}], "e": {}, "f": "low"}
    schema = {"properties": {"a": {"type": "array"}, "e": {}, "f": TEXT | {"enum": ["low"]}}}
    options = {"tools": [Tool(name="f", parameters=schema, strict=True)], "tool_choice": "required"}
    assert chat("gemma").say("".join(written("gemma", [("f", arguments)])), **options).calls == [
        ("f", arguments)
    ]
    with pytest.raises(ForbiddenError):
        chat("gemma").say("".join(written("gemma", [("f", {"f": "high"})])), **options)


def test_the_tokens_that_a_file_suppresses_are_banned_whatever_the_request():
    def validator(tokens):
        metadata = {"tokenizer.ggml.suppress_tokens": tokens}
        return RequestValidator.of_model(
            metadata, vocab_size=500, max_context=9, stop_ids=frozenset(), thinks_by_default=False
        )

    biases = dict(validator(np.int32([7, 900])).request([1], {"logit_bias": {7: 100, 8: 1}}).sampler.biases)
    assert biases.keys() == {7, 8} and biases[7] < -1e5
    with pytest.raises(ModelError, match="suppress_tokens"):
        validator(np.arange(400))
