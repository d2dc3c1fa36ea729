"""Images through the official SDKs, to a tiny model with a real tower."""

import base64
import socket

import pytest

from strata.server.protocols.parts import NOT_INLINE
from tests.support import vision_files
from tests.support.live_server import CHAT, EVERY_WAY, MSG, RESP, ROUTES, live_server, question
from tests.support.vision_files import image_part, png, text_part, with_tool_result

FILE = png(seed=4)
ROWS = 6


@pytest.fixture(scope="module")
def server(model):
    tiny = model("qwen4exp")
    with live_server(tiny.path, device="cpu", max_context=1024, **tiny.options) as server:
        submit, server.prompts = server.engine._text._images.expanded, []

        def noting(*arguments):
            server.prompts.append(submit(*arguments))
            return server.prompts[-1]

        server.engine._text._images.expanded = noting
        yield server


def asked(server, route, fields, stream=False):
    """The prompt that the request became, and the size that its reply gave for that."""
    usage = server.ask(route, stream, fields).raw.usage
    count = usage.prompt_tokens if route == CHAT else usage.input_tokens
    return server.prompts[-1], count + (
        route == MSG and usage.cache_read_input_tokens + usage.cache_creation_input_tokens
    )


@pytest.mark.parametrize(("route", "stream"), EVERY_WAY)
def test_an_image_stands_where_it_was_sent_and_is_counted(server, route, stream):
    parts = [text_part(route, "Before"), image_part(route, FILE, "image/jpeg"), text_part(route, "After")]
    prompt, count = asked(server, route, question(route, parts, cap=2), stream)
    ((file, cells),) = [(image.data, image.cells) for image in prompt.images]
    assert (file, len(cells), count) == (FILE, ROWS, len(prompt))
    assert server.engine.detokenize(prompt.ids[: cells[0]]).endswith("Before")
    assert server.engine.detokenize(prompt.ids[cells[-1] + 1 :]).startswith("After")


@pytest.mark.parametrize("route", ROUTES)
def test_a_tools_result_may_have_images(server, route):
    files = [FILE, png(seed=5)]
    result = [text_part(route, "Taken"), *(image_part(route, file) for file in files)]
    prompt, _ = asked(server, route, with_tool_result(route, question(route, cap=2), result))
    assert [image.data for image in prompt.images] == files
    assert server.engine.detokenize(prompt.ids[: prompt.images[0].cells[0]]).endswith("Taken")


def test_counting_includes_images(server):
    messages = question(MSG, [image_part(MSG, FILE)])["messages"]
    counted = server.anthropic.messages.count_tokens(model="any", messages=messages).input_tokens
    assert counted == len(server.prompts[-1]) and server.prompts[-1].ids.count(vision_files.PAD) == ROWS


def test_the_ability_is_reported(server):
    assert server.http.get("/props").json()["modalities"]["vision"] is True
    assert server.openai.models.list().data[0].architecture["input_modalities"] == ["text", "image"]


@pytest.mark.parametrize(
    "spelling",
    [base64.urlsafe_b64encode(FILE).rstrip(b"="), base64.encodebytes(FILE), base64.b64encode(FILE) + b"\r\n"],
    ids=["for URLs", "in lines", "with an end of line"],
)
def test_base64_as_programs_write_it(server, spelling):
    part = {"type": "image_url", "image_url": f"data:application/octet-stream;base64,{spelling.decode()}"}
    assert asked(server, CHAT, question(CHAT, [part], cap=1))[0].images[0].data == FILE


def test_no_address_or_path_is_opened(server, tmp_path):
    (path := tmp_path / "a.png").write_bytes(FILE)
    with socket.create_server(("127.0.0.1", 0)) as bait:
        for url in str(path), path.as_uri(), f"http://127.0.0.1:{bait.getsockname()[1]}/a.png":
            parts = {
                CHAT: {"type": "image_url", "image_url": {"url": url}},
                MSG: {"type": "image", "source": {"type": "url", "url": url}},
                RESP: {"type": "input_image", "image_url": url},
            }
            for route, part in parts.items():
                prompt, _ = asked(server, route, question(route, [part], cap=1))
                assert not prompt.images and NOT_INLINE in server.engine.detokenize(prompt.ids)
        bait.setblocking(False)
        with pytest.raises(BlockingIOError):
            bait.accept()


@pytest.mark.parametrize("route", ROUTES)
def test_a_cut_file_does_not_end_the_conversation(server, route):
    prompt, _ = asked(server, route, question(route, [image_part(route, FILE[:500])], cap=1))
    assert "left out here: its file is cut short" in server.engine.detokenize(prompt.ids)


def test_a_history_of_screenshots_may_pass_the_limit_of_a_body_of_text(server):
    large = image_part(CHAT, FILE + bytes(9 << 20))
    assert len(asked(server, CHAT, question(CHAT, [large] * 3, cap=1))[0].images) == 3
