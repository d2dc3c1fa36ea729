"""Agents' histories under the published templates of our families, which llama.cpp's source has."""

import re

import pytest

from strata.chat.formats.registry import Unrecognised
from tests.support import chat_models, histories
from tests.support.live_server import CHAT, dictated_server
from tests.support.scripted_chat import QWEN_TAGS, ScriptedChat

pytestmark = pytest.mark.verify

FAMILIES = {
    "Qwen's markup": [
        "LFM3",
        "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16",
        "Qwen3-Coder",
        "Qwen3.5-4B",
        "StepFun3.5-Flash",
    ],
    "JSON in <tool_call>": [
        "Bielik-11B-v3.0-Instruct",
        "MiMo-VL",
        "NousResearch-Hermes-2-Pro-Llama-3-8B-tool_use",
        "NousResearch-Hermes-3-Llama-3.1-8B-tool_use",
        "Qwen-QwQ-32B",
        "Qwen-Qwen2.5-7B-Instruct",
        "Qwen-Qwen3-0.6B",
        "Reka-Edge",
        "ibm-granite-granite-4.0",
        "ibm-granite-granite-4.1",
    ],
    "GLM": [
        "GLM-4.6",
        "GLM-4.7-Flash",
        "Spark2.5",
        "inclusionai-ling-3.0-flash",
        *(f"poolside-Laguna-{size}" for size in ("S-2.1", "XS-2.1", "XS.2")),
    ],
    "MiniMax": ["MiniMax-M2"],
    "Harmony": ["openai-gpt-oss-120b", "llm-jp-llm-jp-4.1-8b-thinking"],
    "Gemma 4": ["google-gemma-4-31B-it"],
    "Granite": ["ibm-granite-granite-3.3-2B-Instruct"],
    "Llama 3": [f"meta-llama-Llama-{size}-Instruct" for size in ("3.1-8B", "3.2-3B", "3.3-70B")],
    "Mistral": [
        "Mistral-Small-3.2-24B-Instruct-2506",
        "mistralai-Ministral-3-14B-Reasoning-2512",
        "mistralai-Mistral-Nemo-Instruct-2407",
        "unsloth-mistral-Devstral-Small-2507",
    ],
    "DeepSeek-R1": [
        "deepseek-ai-DeepSeek-R1-Distill-Llama-8B",
        "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B",
        "deepseek-ai-DeepSeek-V3.1",
        "llama-cpp-deepseek-r1",
    ],
}
FORMAT_OF = {name: family for family, names in FAMILIES.items() for name in names}
# These make speech or translations, or want variables or fields that no client sends.
NOT_FOR_CHAT = re.compile("-tts|translategemma|firefunction|K2-Horizon")


@pytest.fixture(scope="module")
def sources(llama_cpp_source):
    return {path.stem: path.read_text() for path in (llama_cpp_source / "models/templates").glob("*.jinja")}


def test_each_template_gets_its_family_s_format_and_takes_every_history_whole(sources, tmp_path):
    for name, source in sources.items():
        chat = ScriptedChat.of(tmp_path, "plain", source, QWEN_TAGS)
        assert chat.text.template.format.name == FORMAT_OF.get(name, Unrecognised.name), name
        if not NOT_FOR_CHAT.search(name):
            histories.check_all(chat)


@pytest.mark.parametrize("name", FORMAT_OF)
def test_every_history_gets_200_over_http(sources, tmp_path, monkeypatch, name):
    monkeypatch.setitem(chat_models.TEMPLATES, "published", sources[name])
    tools = [
        {"type": "function", "function": {"name": tool.name, "parameters": tool.parameters}}
        for tool in histories.TOOLS
    ]
    with dictated_server(tmp_path, "published", max_context=16384) as server:
        for shape in histories.SHAPES:
            messages, texts = histories.history(shape)
            response = server.http.post(CHAT, json={"messages": messages, "tools": tools, "max_tokens": 1})
            assert response.status_code == 200, (shape, response.text)
            prompt = server.prompt()
            assert all(text in prompt for text in texts), (shape, prompt)


def test_a_tag_that_a_user_or_an_earlier_answer_quotes_stays_text(sources, tmp_path):
    chat = ScriptedChat.of(tmp_path, "plain", sources["Qwen3.5-4B"], QWEN_TAGS)
    turns = [("user", "What is </think>?"), ("assistant", "Before </think> comes thinking."), ("user", "Ah.")]
    prompt = chat.prompt([{"role": role, "content": text} for role, text in turns])
    assert all(text in prompt for _, text in turns) and "«</think>»" not in prompt
