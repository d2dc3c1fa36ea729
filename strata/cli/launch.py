"""`strata launch` starts a coding agent against a running server, through its flags and variables alone."""

import argparse
import json
import os
import shutil
import signal
from functools import partial
from typing import NamedTuple

from strata import OptionError
from strata.cli.console import harmless, say
from strata.cli.remote import RemoteModel, connect
from strata.cli.signals import run_until_signal

_PACKAGES = {"claude": "@anthropic-ai/claude-code", "codex": "@openai/codex", "opencode": "opencode-ai"}
_KEY_VARIABLE = "STRATA_API_KEY"
_MOST_OUTPUT = 32_000  # tokens, which the agents set aside of the context
_AGENTS_CONTEXT = 32_768
# Each would send Claude Code to another provider, or a real key to this server.
_CLAUDE_OVERRIDES = (
    "ANTHROPIC_API_KEY",
    *(f"CLAUDE_CODE_USE_{name}" for name in ("BEDROCK", "VERTEX", "FOUNDRY")),
)


class Invocation(NamedTuple):
    """What aims a client at a server."""

    flags: list[str]
    variables: dict[str, str]


def run(args: argparse.Namespace) -> None:
    if not (program := shutil.which(args.client)):
        raise OptionError(
            f"{args.client} is not on the PATH; install it with `npm install -g {_PACKAGES[args.client]}`"
        )
    model = run_until_signal(partial(_model, args))
    say(
        harmless(
            f"starting {args.client} with {model.name} at {args.url}, and a context of {model.max_context:,}"
        )
    )
    if model.max_context < _AGENTS_CONTEXT:
        say(f"warning: an agent needs a context of about {_AGENTS_CONTEXT:,}; give the server --max-context")
    flags, variables = invocation(args.client, args.url, args.key or "unused", model)
    environment = {
        name: value
        for name, value in os.environ.items()
        if args.client != "claude" or name not in _CLAUDE_OVERRIDES
    }
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and the client would inherit that
    try:
        os.execve(program, [args.client, *flags, *args.rest], environment | variables)
    except OSError as error:
        raise OptionError(f"cannot start {program}: {error.strerror}; install it again") from None


async def _model(args: argparse.Namespace) -> RemoteModel:
    async with connect(args.url, args.key, args.model) as model:
        return model


def invocation(client: str, url: str, key: str, model: RemoteModel) -> Invocation:
    """The key goes into a variable, which `ps` does not show."""
    context, output = model.max_context, min(model.max_context // 4, _MOST_OUTPUT)
    if client == "claude":
        roles = ("MODEL", *(f"DEFAULT_{name}_MODEL" for name in ("OPUS", "SONNET", "HAIKU")))
        variables = {f"ANTHROPIC_{role}": model.name for role in roles} | {
            "ANTHROPIC_BASE_URL": url,
            "ANTHROPIC_AUTH_TOKEN": key,
            "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(context),
            "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(output),
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        }
        return Invocation([], variables)
    if client == "codex":
        provider = {
            "name": "Strata",
            "base_url": f"{url}/v1",
            "wire_api": "responses",
            "env_key": _KEY_VARIABLE,
        }
        settings = {
            "model": model.name,
            "model_provider": "strata",
            "model_context_window": context,
            "web_search": "disabled",
            **{f"model_providers.strata.{name}": value for name, value in provider.items()},
        }
        pairs = (
            ("-c", f"{name}={json.dumps(value, ensure_ascii=False)}") for name, value in settings.items()
        )
        return Invocation([word for pair in pairs for word in pair], {_KEY_VARIABLE: key})
    inputs = ["text", "image"] if model.vision else ["text"]
    entry = {
        "limit": {"context": context, "output": output},
        "modalities": {"input": inputs, "output": ["text"]},
    }
    options = {"baseURL": f"{url}/v1", "apiKey": f"{{env:{_KEY_VARIABLE}}}"}
    config = {
        "provider": {
            "strata": {"npm": "@ai-sdk/openai-compatible", "options": options, "models": {model.name: entry}}
        },
        **dict.fromkeys(["model", "small_model"], f"strata/{model.name}"),
    }
    return Invocation([], {"OPENCODE_CONFIG_CONTENT": json.dumps(config), _KEY_VARIABLE: key})
