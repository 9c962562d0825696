"""The flags and environment variables that point each coding agent at a gateway."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

_KEY_VARIABLE = "STOKER_API_KEY"
_MAX_OUTPUT_TOKENS = 32_000  # The agents' own default.


@dataclass(frozen=True)
class ServedModel:
    """A model, and the gateway that serves it."""

    url: str
    """The gateway's root, without `/v1`."""
    api_key: str
    name: str
    context_size: int
    capabilities: list[str]

    @property
    def max_output_tokens(self) -> int:
        """Agents keep this much of the context free, and compact their history to do so."""
        return min(self.context_size // 8, _MAX_OUTPUT_TOKENS)


class Setup(NamedTuple):
    """What to start an agent with. A variable that is None is removed from the environment."""

    flags: list[str]
    variables: Mapping[str, str | None]


class Agent(NamedTuple):
    """An agent's npm package, and how to set it up. Its command is its key in `AGENTS`."""

    package: str
    set_up: Callable[[ServedModel], Setup]
    min_context_size: int = 32_768


def _claude(model: ServedModel) -> Setup:
    tiers = (f"ANTHROPIC_DEFAULT_{tier}_MODEL" for tier in ("FABLE", "OPUS", "SONNET", "HAIKU"))
    clouds = (f"CLAUDE_CODE_USE_{cloud}" for cloud in ("BEDROCK", "FOUNDRY", "VERTEX"))
    variables = {
        "ANTHROPIC_BASE_URL": model.url,
        "ANTHROPIC_AUTH_TOKEN": model.api_key,
        **dict.fromkeys(["ANTHROPIC_API_KEY", "ANTHROPIC_SMALL_FAST_MODEL", *clouds]),
        **dict.fromkeys(["ANTHROPIC_MODEL", "CLAUDE_CODE_SUBAGENT_MODEL", *tiers], model.name),
        # Otherwise a provider in the user's settings files would override these variables.
        "CLAUDE_CODE_PROVIDER_MANAGED_BY_HOST": "1",
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(model.context_size),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(model.max_output_tokens),
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    }
    return Setup([], variables)


def _codex(model: ServedModel) -> Setup:
    settings = {
        "model": model.name,
        "model_context_window": model.context_size,
        "model_provider": "stoker",
        "model_providers.stoker.name": "Stoker",
        "model_providers.stoker.base_url": f"{model.url}/v1",
        "model_providers.stoker.wire_api": "responses",
        "model_providers.stoker.env_key": _KEY_VARIABLE,
        "web_search": "disabled",
        "analytics.enabled": False,
        "check_for_update_on_startup": False,
    }
    # Codex reads each value as TOML, which has JSON's strings but not its surrogate pairs.
    assignments = (f"{k}={json.dumps(v, ensure_ascii=False)}" for k, v in settings.items())
    flags = [word for each in assignments for word in ("-c", each)]
    return Setup(flags, {_KEY_VARIABLE: model.api_key})


def _opencode(model: ServedModel) -> Setup:
    inputs = ["text", "image"] if "vision" in model.capabilities else ["text"]
    details = {
        "limit": {"context": model.context_size, "output": model.max_output_tokens},
        "modalities": {"input": inputs, "output": ["text"]},
        "reasoning": "reasoning" in model.capabilities,
    }
    provider = {
        "name": "Stoker",
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{model.url}/v1", "apiKey": f"{{env:{_KEY_VARIABLE}}}"},
        "models": {model.name: details},
    }
    config = {
        "provider": {"stoker": provider},
        "enabled_providers": ["stoker"],
        **dict.fromkeys(["model", "small_model"], f"stoker/{model.name}"),
    }
    variables = {
        _KEY_VARIABLE: model.api_key,
        "OPENCODE_CONFIG_CONTENT": json.dumps(config),
        "OPENCODE_DISABLE_AUTOUPDATE": "1",
        "OPENCODE_DISABLE_MODELS_FETCH": "1",
    }
    return Setup([], variables)


AGENTS = {
    # It compacts 13,000 tokens before its limit, which in 32,768 is just after its first request.
    "claude": Agent("@anthropic-ai/claude-code", _claude, min_context_size=65_536),
    "codex": Agent("@openai/codex", _codex),
    "opencode": Agent("opencode-ai", _opencode),
}
