"""Our token ids against llama.cpp's on the same files, and our prompts against transformers'."""

import json
import random
import re
import subprocess
import unicodedata
from dataclasses import replace

import pytest

from strata.chat.template import ChatTemplate
from strata.chat.tokenizer import Tokenizer
from strata.weights.gguf_files.model_file import open_model
from strata.weights.gguf_files.pre_tokenizers import PRE_TOKENIZERS
from tests.support.real_models import real_checkpoint
from tests.support.vocabulary import encoded, write_vocabulary

pytestmark = pytest.mark.verify

TEXTS = [
    "Hello, world! I'm sure they'LL say it's 3.14159, not 1,000,000 or 20261225.",
    "def f(x: int) -> str:\n\tif x >= 0x1F:\r\n        return f'{x!r:>10}'  # naïve\n\n\n    pass   \n",
    '#include <stdio.h>\nint main(){for(;;)printf("%d\\n",a[i++]<<2|~b);}//camelCaseHTTPServer/x\n',
    "Größe façade İstanbul ǅ ﬁ e\u0301 Привет, мир! Γειά σου κόσμε",
    "你好，世界。日本語のテキスト、ｶﾀｶﾅ。안녕하세요 𠀀",
    "مرحبا بالعالم ١٢٣ שָׁלוֹם नमस्ते दुनिया ४२ สวัสดีครับ",
    "👩‍👩‍👧‍👦 🇩🇪 👍🏽 ❤️ ∑x² ≤ ½ Ⅷ €5 “quoted” — … ▁",
    " \u00a0\u2003\u3000\u200b\ufeff\u2028\x85\x0b\x0c \x01\x04\x1c\x7f" + " " * 70 + "end ",
    "<|im_start|>user\nhi<|im_end|> <|endoftext|><|start_of_role|>a<|end_of_text|><s> b</s><|eot_id|><|im_",
]

MESSAGES = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": " Is 1 <"},
    {"role": "assistant", "content": "<think>\nUnfinished.\n</think>\n\nThan what?"},
    {"role": "user", "content": "\n".join(TEXTS[:-1])},
]
TOOL = {
    "name": "compare",
    "description": "Is a < b? «Exact»",
    "parameters": {"type": "object", "properties": {"a": {"type": "number", "description": "left"}}},
}
TEMPLATES = [
    "Qwen-Qwen3-0.6B",
    "Qwen3-Coder",
    "Qwen3.5-4B",
    "Qwen-Qwen2.5-7B-Instruct",
    "HuggingFaceTB-SmolLM3-3B",
    "ibm-granite-granite-4.0",
    "meta-llama-Llama-3.2-3B-Instruct",
    "mistralai-Mistral-Nemo-Instruct-2407",
]
RENDER = """
import json, sys, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
options = {"add_generation_prompt": True, "tokenize": False}
print(json.dumps([tokenizer.apply_chat_template(**case, **options) for case in json.load(sys.stdin)]))
"""


def mixture(texts):
    """The texts, then seeded scraps of them, which put every kind of character beside every other."""
    chance = random.Random(0)
    whole = "\n".join(texts)
    starts = (chance.randrange(len(whole)) for _ in range(4000))
    return whole + "".join(whole[start : start + chance.randint(1, 6)] for start in starts)


def run_llama_tokenize(llama_cpp, path, text, *flags):
    command = [llama_cpp / "llama-tokenize", "-m", path, "--stdin", "--ids", "--no-escape", *flags]
    return subprocess.run(command, input=text.encode(), capture_output=True, check=True, timeout=120)


def llama_tokenize(*arguments):
    return json.loads(run_llama_tokenize(*arguments).stdout.splitlines()[-1])


def assert_same_ids(llama_cpp, path, text):
    tokenizer = Tokenizer.from_model(open_model(path))
    assert tokenizer.encode(text, special=True, add_bos=True) == llama_tokenize(llama_cpp, path, text)
    plain = llama_tokenize(llama_cpp, path, text, "--no-bos", "--no-parse-special")
    assert tokenizer.encode(text, special=False, add_bos=False) == plain
    log = run_llama_tokenize(llama_cpp, path, "a", "--verbose").stderr
    assert tokenizer.stop_ids == set(map(int, re.findall(rb"EOG token += (\d+)", log)))


@pytest.mark.parametrize("name", ["granite", "smollm2"])
def test_real_models(llama_cpp, real_model, name):
    assert_same_ids(llama_cpp, real_model(name, "Q8_0"), mixture(TEXTS))


def test_a_real_chat_prompt(llama_cpp, real_model):
    path = real_model("granite", "Q8_0")
    model = open_model(path)
    template = ChatTemplate.from_model(model, Tokenizer.from_model(model))
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Is 1 <"}]
    prompt = (
        "<|start_of_role|>system<|end_of_role|>Be brief.<|end_of_text|>\n"
        "<|start_of_role|>user<|end_of_role|>Is 1 <<|end_of_text|>\n"
        "<|start_of_role|>assistant<|end_of_role|>"
    )
    assert encoded(template, messages) == llama_tokenize(llama_cpp, path, prompt)


@pytest.mark.parametrize("name", ["granite", "smollm2"])
def test_templates_render_as_in_transformers(llama_cpp_python, llama_cpp_source, real_model, name):
    model = open_model(real_model(name, "Q8_0"))
    tokenizer = Tokenizer.from_model(model)
    others = [(llama_cpp_source / f"models/templates/{each}.jinja").read_text() for each in TEMPLATES]
    cases = [
        {"chat_template": source, "conversation": messages, "tools": tools}
        for source in [None, *others]  # None is the model's own
        for messages in (MESSAGES, MESSAGES[1:2])
        for tools in (None, [{"type": "function", "function": TOOL}])
    ]
    # We take a block of thinking that opens an answer for its `reasoning_content`. The other templates do
    # that themselves, or know of no thinking. SmolLM3's would show it as text, so it is given them apart.
    apart = {"role": "assistant", "content": "Than what?", "reasoning_content": "Unfinished."}
    theirs = [
        case | {"conversation": [apart if each is MESSAGES[2] else each for each in case["conversation"]]}
        if case["chat_template"] == others[TEMPLATES.index("HuggingFaceTB-SmolLM3-3B")]
        else case
        for case in cases
    ]
    command = [llama_cpp_python, "-c", RENDER, real_checkpoint(name)]
    result = subprocess.run(command, input=json.dumps(theirs).encode(), stdout=subprocess.PIPE, check=True)

    for case, prompt in zip(cases, json.loads(result.stdout), strict=True):
        template = ChatTemplate(case["chat_template"] or model.text("tokenizer.chat_template"), tokenizer)
        expected = tokenizer.encode(prompt, special=True, add_bos=True)
        assert encoded(template, case["conversation"], tools=case["tools"]) == expected


@pytest.mark.parametrize(
    "name",
    ["openai-gpt-oss-120b", "google-gemma-4-31B-it", "GLM-4.6", "GLM-4.7-Flash", "MiniMax-M2", "Qwen3-Coder"],
)
def test_an_agent_s_turns_render_as_in_transformers(llama_cpp_python, llama_cpp_source, real_model, name):
    """Harmony's template has its own name for the thinking."""
    tokenizer = Tokenizer.from_model(open_model(real_model("smollm2", "Q8_0")))
    source = (llama_cpp_source / f"models/templates/{name}.jinja").read_text()
    call = {"id": "c1", "type": "function", "function": {"name": "compare", "arguments": {"a": 1.5}}}
    messages = [
        *MESSAGES[:2],
        {"role": "assistant", "content": "Than what?"},
        MESSAGES[3],
        {"role": "assistant", "content": "", "reasoning_content": "Ask.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c1", "name": "compare", "content": 'It is "less".\n'},
    ]
    theirs = [each | {"thinking": "Ask."} if "tool_calls" in each else each for each in messages]
    tools = [{"type": "function", "function": TOOL}]
    counts = (2, 4, 6)
    cases = [{"chat_template": source, "conversation": theirs[:count], "tools": tools} for count in counts]
    command = [llama_cpp_python, "-c", RENDER, real_checkpoint("smollm2")]
    result = subprocess.run(command, input=json.dumps(cases).encode(), stdout=subprocess.PIPE, check=True)
    for count, prompt in zip(counts, json.loads(result.stdout), strict=True):
        ours = encoded(ChatTemplate(source, tokenizer), messages[:count], tools=tools)
        assert ours == tokenizer.encode(prompt, special=True, add_bos=True)


@pytest.fixture
def qwen35_as_in_llama_cpp(monkeypatch):
    """Without the two ways in which we follow the model's makers instead."""
    monkeypatch.setitem(PRE_TOKENIZERS, "qwen35", replace(PRE_TOKENIZERS["qwen35"], nfc=False, stops=()))


def test_qwen35_is_llama_cpp_s_after_nfc(llama_cpp, llama_cpp_source):
    path = llama_cpp_source / "models/ggml-vocab-qwen35.gguf"
    text = path.with_suffix(".gguf.inp").read_bytes().decode() + mixture(TEXTS[:-1])
    composed = unicodedata.normalize("NFC", text)
    assert composed != text
    ours = Tokenizer.from_model(open_model(path)).encode(text, special=True, add_bos=True)
    assert ours == llama_tokenize(llama_cpp, path, composed)


@pytest.mark.usefixtures("qwen35_as_in_llama_cpp")
@pytest.mark.parametrize(
    "name", ["gemma-4", "gpt-2", "llama-bpe", "llama-spm", "qwen2", "qwen35", "refact", "starcoder"]
)
def test_llama_cpp_s_own_cases(llama_cpp, llama_cpp_source, name):
    path = llama_cpp_source / "models" / f"ggml-vocab-{name}.gguf"
    separator = "\n__ggml_vocab_test__\n"
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().removesuffix(separator).split(separator)
    expected = [
        list(map(int, line.split())) for line in path.with_suffix(".gguf.out").read_text().splitlines()
    ]
    tokenizer = Tokenizer.from_model(open_model(path))

    assert texts
    assert [tokenizer.encode(text, special=False, add_bos=False) for text in texts] == expected
    prefix = " " if name == "llama-spm" else ""
    assert [tokenizer.decode(ids) for ids in expected] == [text and prefix + text for text in texts]
    assert_same_ids(llama_cpp, path, mixture(TEXTS))


@pytest.mark.usefixtures("qwen35_as_in_llama_cpp")
@pytest.mark.parametrize("name", PRE_TOKENIZERS)
def test_each_pre_tokenizer_on_llama_3_s_tokens(llama_cpp, llama_cpp_source, tmp_path, name):
    source = open_model(llama_cpp_source / "models/ggml-vocab-llama-bpe.gguf")
    path = write_vocabulary(
        tmp_path / "vocabulary.gguf",
        model="gpt2",
        pre=name,
        tokens=source.strings("tokenizer.ggml.tokens"),
        merges=source.strings("tokenizer.ggml.merges"),
        token_type=source.metadata["tokenizer.ggml.token_type"].tolist(),
        bos_token_id=128000,
    )
    text = mixture(TEXTS)
    ours = Tokenizer.from_model(open_model(path)).encode(text, special=True, add_bos=True)
    assert ours == llama_tokenize(llama_cpp, path, text)
