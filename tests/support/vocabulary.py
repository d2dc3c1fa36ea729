"""A tiny byte-level BPE vocabulary with a ChatML template, for test models."""

import itertools
import string

import gguf

CONTROL_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")

CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def byte_tokens():
    """GPT-2's spelling of each byte: visible Latin-1 stands for itself, the rest count up from 256."""
    spare = itertools.count(256)
    return [chr(byte if chr(byte).isprintable() and byte != 32 else next(spare)) for byte in range(256)]


def vocabulary(size, controls=CONTROL_TOKENS):
    """Tokens and merges. Ids 0 to 255 are the bytes, and the last are the `controls`."""
    assert size >= 300
    tokens = byte_tokens()
    merges = []
    stems = [tokens[ord(" ")], *string.ascii_lowercase]
    for stem in stems:  # grows as we go
        for letter in string.ascii_lowercase:
            if len(tokens) == size - len(controls):
                return [*tokens, *controls], merges
            tokens.append(stem + letter)
            merges.append(f"{stem} {letter}")
            stems.append(stem + letter)


def add_tokenizer(writer, size, more_controls=(), template=None):
    """Add a vocabulary of `size` tokens. Ids `size - 3` and `size - 1` end a turn."""
    controls = (*more_controls, *CONTROL_TOKENS)
    tokens, merges = vocabulary(size, controls)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if token in controls else gguf.TokenType.NORMAL for token in tokens]
    )
    writer.add_token_merges(merges)
    writer.add_bos_token_id(tokens.index("<|endoftext|>"))
    writer.add_eos_token_id(tokens.index("<|im_end|>"))
    writer.add_add_bos_token(False)
    writer.add_chat_template(template or CHAT_TEMPLATE)


def write_vocabulary(path, **keys):
    """A GGUF file that holds only the given `tokenizer.ggml.*` keys."""
    writer = gguf.GGUFWriter(path, "llama")
    for key, value in keys.items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(f"tokenizer.ggml.{key}", value, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


def encoded(template, messages, /, **variables):
    return template.tokenize(template.render(messages, variables))
