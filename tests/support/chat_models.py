"""Tiny models whose templates mark thinking and calls as each family's do. Ids 0 to 255 are bytes."""

import gguf

from tests.support import tiny_model, vocabulary

END = tiny_model.VOCABULARY - 1  # of a turn

_TURNS = """
{%- if tools %}{{ '<|im_start|>tools\n' + tools | tojson + '<|im_end|>\n' }}{% endif %}
{%- for message in messages %}
{%- if message.role == 'system' and not loop.first %}{{ raise_exception('a late system message') }}{% endif %}
{{- '<|im_start|>' + message.role + '\n' }}
{%- if message.reasoning_content %}{{ '[' + message.reasoning_content + ']' }}{% endif %}
{{- message.content }}CALLS{{ '<|im_end|>\n' }}
{%- endfor %}
{{- '<|im_start|>assistant\n' }}"""
_MARKUP = """{% for call in message.tool_calls or [] %}
{{- '<tool_call>\n<function=' + call.function.name + '>\n' }}
{%- for key, value in call.function.arguments | items %}
{{- '<parameter=' + key + '>\n' + (value if value is string else value | tojson) + '\n</parameter>\n' }}
{%- endfor %}{{ '</function>\n</tool_call>' }}{% endfor %}"""
_JSON = """{% for call in message.tool_calls or [] %}
{{- '<tool_call>\n' + call.function | tojson + '\n</tool_call>' }}{% endfor %}"""
_LEVELS = """
{%- if reasoning_effort is defined and reasoning_effort not in ['low', 'medium', 'xhigh'] %}
{{- raise_exception('no such effort') }}{% endif %}
{%- if reasoning_effort is defined %}{{ 'effort ' + reasoning_effort + '\n' }}{% endif %}"""
_OFF = "'<think>\n\n</think>\n\n' if enable_thinking is false"

# These three refuse or drop what the published templates of their families do.
_LLAMA3 = """
{%- if tools %}{{ '<|start_header_id|>tools\n' + tools | tojson + '<|im_end|>' }}{% endif %}
{%- for m in messages %}
{{- '<|start_header_id|>' + ('ipython' if m.role == 'tool' else m.role) + '\n' }}
{%- if m.tool_calls %}
{%- if m.tool_calls | length > 1 %}{{ raise_exception('one call a turn') }}{% endif %}
{%- set f = m.tool_calls[0].function %}
{{- '{"name": "' + f.name + '", "parameters": ' + f.arguments | tojson + '}' }}
{%- else %}{{ m.content | tojson if m.role == 'tool' else m.content }}{% endif %}
{{- '<|im_end|>' }}
{%- endfor %}{{ '<|start_header_id|>assistant\n' }}"""
_MISTRAL = """
{%- set system = messages[0].content if messages[0].role == 'system' else '' %}
{%- set turns = messages[1:] if messages[0].role == 'system' else messages %}
{%- for m in turns if m.role != 'tool' and not m.tool_calls %}
{%- if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('roles take turns') }}{% endif %}
{%- endfor %}
{%- if tools %}{{ '[AVAILABLE_TOOLS]' + tools | tojson }}{% endif %}
{%- for m in turns %}
{%- for id in (m.tool_calls or []) | map(attribute='id') | list + [m.tool_call_id or 'unchecked'] %}
{%- if id | length != 9 %}{{ raise_exception('an id has nine characters') }}{% endif %}
{%- endfor %}
{%- if m.role == 'user' %}{{ '[INST]' + (system if loop.last else '') + m.content + '[/INST]' }}
{%- elif m.role == 'tool' %}{{ '[TOOL_RESULTS]' + m.tool_call_id + m.content }}
{%- elif m.tool_calls %}WRITTEN<|im_end|>
{%- elif m.content %}{{ m.content }}<|im_end|>
{%- else %}{{ raise_exception('an empty reply') }}{% endif %}
{%- endfor %}"""
_MISTRAL_LIST = "[TOOL_CALLS]{{ m.tool_calls | map(attribute='function') | list | tojson }}"
_MISTRAL_NAMED = """{% for c in m.tool_calls %}{# [THINK] #}
{{- '[TOOL_CALLS]' + c.function.name + '[CALL_ID]' + c.id + '[ARGS]' + c.function.arguments | tojson }}
{%- endfor %}"""
_DEEPSEEK = """
{%- for m in messages %}
{%- if m.tool_calls %}{{ '<｜tool▁calls▁begin｜>```json' + m.tool_calls[0].function.arguments }}
{%- else %}{{ '<|im_start|>' + m.role + '\n' + m.content.split('</think>')[-1] + '<|im_end|>' }}{% endif %}
{%- endfor %}{{ '<|im_start|>assistant\n<think>\n' }}"""

_GLM = """{% for call in message.tool_calls or [] %}{{ '~<tool_call>' + call.function.name + '~' }}
{%- for key, value in call.function.arguments | items %}
{{- '<arg_key>' + key + '</arg_key>~<arg_value>' + (value if value is string else value | tojson) }}
{{- '</arg_value>~' }}{% endfor %}{{ '</tool_call>' }}{% endfor %}"""
_MINIMAX = """{% if message.tool_calls %}{{ '\n<minimax:tool_call>\n' }}{% for call in message.tool_calls %}
{{- '<invoke name="' + call.function.name + '">\n' }}
{%- for key, value in call.function.arguments | items %}
{{- '<parameter name="' + key + '">' + (value if value is string else value | tojson) + '</parameter>\n' }}
{%- endfor %}{{ '</invoke>\n' }}{% endfor %}{{ '</minimax:tool_call>' }}{% endif %}"""
# These two misplace or lose a turn's text beside its calls, as the published ones do.
_HARMONY = """
{{- '<|start|>system<|message|>' + (reasoning_effort or 'medium') + (tools | tojson if tools else '') }}
{%- for m in messages %}{{ '<|end|>' }}
{%- if m.tool_calls %}{% set f = m.tool_calls[0].function %}
{{- '<|start|>assistant<|channel|>analysis<|message|>' + m.thinking + '<|end|>' if m.thinking else '' }}
{{- '<|start|>assistant to=functions.' + f.name + '<|channel|>commentary json<|message|>' }}
{{- f.arguments | tojson + '<|call|>' }}
{%- elif m.role == 'tool' and not (loop.previtem and loop.previtem.tool_calls) %}
{{- raise_exception('stray') }}
{%- else %}{{ '<|start|>' + m.role + '<|channel|>final' * (m.role == 'assistant') }}
{{- '<|message|>' + m.content }}
{%- endif %}{% endfor %}{{ '<|end|><|start|>assistant' }}"""
_GEMMA = """
{%- if tools %}{{ '<|turn>tools\n' + tools | tojson + '<|im_end|>' }}{% endif %}
{%- for m in messages %}{{ '<|turn>' + m.role + '\n' }}
{%- for call in m.tool_calls or [] %}{{ '<|tool_call>call:' + call.function.name + '{' }}
{%- for key, value in call.function.arguments | dictsort %}{{ key + ':<|"|>' ~ value ~ '<|"|>,' }}{% endfor %}
{{- '}<tool_call|>' }}{% endfor %}{{ m.content + '<|im_end|>' }}
{%- endfor %}{{ '<|turn>assistant\n' + ('' if enable_thinking else '<|channel>thought\n<channel|>') }}"""

TEMPLATES = {
    # As Flash-Next's: the prompt ends inside the thinking, unless that is off.
    "markup": _LEVELS + _TURNS.replace("CALLS", _MARKUP) + "{{ " + _OFF + " else '<think>\n' }}",
    # As Qwen3's: the model opens its thinking itself.
    "json": _TURNS.replace("CALLS", _JSON) + "{{ " + _OFF + " else '' }}",
    # As Granite 3.1's: no thinking, and earlier calls are not shown.
    "list": "{# <|tool_call|> #}" + _TURNS.replace("CALLS", ""),
    "plain": vocabulary.CHAT_TEMPLATE,
    "llama3": _LLAMA3,
    "mistral-list": _MISTRAL.replace("WRITTEN", _MISTRAL_LIST),
    "mistral-named": _MISTRAL.replace("WRITTEN", _MISTRAL_NAMED),
    "deepseek": _DEEPSEEK,
    "glm-lines": _TURNS.replace("CALLS", _GLM.replace("~", "\n")) + "{{ " + _OFF + " else '' }}",
    "glm": _TURNS.replace("CALLS", _GLM.replace("~", "")) + "{{ " + _OFF + " else '<think>' }}",
    "minimax": _TURNS.replace("CALLS", _MINIMAX) + "{{ '<think>\n' }}",
    "harmony": _HARMONY,
    "gemma": _GEMMA,
}


_MISTRAL_CONTROLS = ("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]", "[THINK]", "[/THINK]", "[INST]", "[/INST]")
CONTROLS = {
    "list": ("<|tool_call|>",),
    "llama3": ("<|python_tag|>", "<|start_header_id|>"),
    "mistral-list": _MISTRAL_CONTROLS,
    "mistral-named": _MISTRAL_CONTROLS,
    "harmony": ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>"),
}


def write(folder, dialect="markup", source=None, user_defined=()):
    """A dialect's control tokens, then `user_defined` ones, take the ids from END - 2 downwards."""

    def edit(writer, weights):
        keys = writer.kv_data[0]
        keys["tokenizer.chat_template"].value = source or TEMPLATES[dialect]
        added = dict.fromkeys(CONTROLS.get(dialect, ["<|endoftext|>"]), gguf.TokenType.CONTROL)
        added |= dict.fromkeys(user_defined, gguf.TokenType.USER_DEFINED)
        for index, (token, kind) in enumerate(added.items()):
            keys["tokenizer.ggml.tokens"].value[END - 2 - index] = token
            keys["tokenizer.ggml.token_type"].value[END - 2 - index] = kind

    return tiny_model.write(folder / f"{dialect}.gguf", edit=edit)
