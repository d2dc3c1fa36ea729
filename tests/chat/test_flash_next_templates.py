"""Flash-Next's published templates, which are not ours to ship. test_history.py has our own of their kind."""

from pathlib import Path

import pytest

from strata.chat.formats.qwen_markup import QwenMarkup
from strata.chat.tokenizer import Tokenizer
from strata.engine.requests.text import TextProcessor
from strata.images.processors import WholeImages
from strata.weights.gguf_files.model_file import open_model
from tests.support import histories, vision_files
from tests.support.replies import markup
from tests.support.scripted_chat import HI, QWEN_TAGS, ScriptedChat
from tools.references.reference_models import VOCABULARY

TEMPLATES = Path(__file__).parents[3] / "shared" / "templates"

pytestmark = pytest.mark.skipif(not TEMPLATES.is_dir(), reason="needs the published templates")


@pytest.fixture(scope="module", params=["official", "unsloth"])
def chat(request, tmp_path_factory):
    source = (TEMPLATES / f"flash-next-{request.param}.jinja").read_text()
    return ScriptedChat.of(tmp_path_factory.mktemp("template"), "markup", source, QWEN_TAGS)


def test_every_history_reaches_the_prompt_whole(chat):
    assert isinstance(chat.text.template.format, QwenMarkup)
    histories.check_all(chat)


@pytest.mark.parametrize("shape", ["su", "suctau", "sct"])
def test_the_next_prompt_begins_with_the_last_one_and_its_reply(chat, shape):
    messages, _ = histories.history(shape)
    reply = "plan\n</think>\n\nOn it.\n\n" + markup("read_file", path="a", lines="[1,2]")
    outcome = chat.say(reply, messages, tools=histories.TOOLS)
    (call,) = outcome.tool_calls
    calls = [{"id": call.id, "function": {"name": call.name, "arguments": outcome.calls[0][1]}}]
    answered = [
        {
            "role": "assistant",
            "content": outcome.text,
            "reasoning_content": outcome.reasoning,
            "tool_calls": calls,
        },
        {"role": "tool", "tool_call_id": call.id, "content": "42"},
        *HI,
    ]
    before = chat.tokenizer.decode(chat.prompt_ids(messages, tools=histories.TOOLS), special=True)
    after = chat.tokenizer.decode(chat.prompt_ids(messages + answered, tools=histories.TOOLS), special=True)
    assert after.startswith(f"{before}{reply}<|im_end|>")


@pytest.mark.parametrize("name", ["official", "unsloth"])
def test_images_stand_where_the_template_puts_them(tmp_path, name):
    source = (TEMPLATES / f"flash-next-{name}.jinja").read_text()
    file = open_model(vision_files.write(tmp_path, "qwen4exp", source).path)
    text, image = TextProcessor(file, VOCABULARY, WholeImages(32, 1, 1)), vision_files.png()
    call = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "look", "arguments": "{}"}}]}
    result = vision_files.user("Taken", image) | {"role": "tool", "tool_call_id": "1"}
    ids = text.encode_chat([vision_files.user(image, "Is <|image_pad|> there?"), call, result], {}, 9999)
    prompt, markup = Tokenizer.from_model(file).decode(ids, special=True), WholeImages.markup
    assert ids.count(vision_files.PAD) == 2
    assert f"user\n{markup}Is <|image_pad|> there?" in prompt
    assert f"<tool_response>\nTaken{markup}\n</tool_response>" in prompt
