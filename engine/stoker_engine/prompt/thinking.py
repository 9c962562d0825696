"""Translates `reasoning_effort` into what a chat template understands.

Templates differ in the variable that turns thinking on and off, and in the levels of effort that
they accept. Both are detected by rendering a probe chat with each candidate.
"""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, Protocol

from stoker_engine.prompt.template import Chat

_LEVELS = ("minimal", "low", "medium", "high", "xhigh", "max")
_UNKNOWN_LEVEL = "probe_level"
# The levels that mean no thinking, or the least, in a template that has no separate switch.
_LOWEST_LEVELS = ("none", "no_think", "minimal")
_LEVEL_VARIABLES = ("reasoning_effort", "reasoning_strength", "thinking_effort")
# The variables that turn thinking on and off, each with its values for off and for on.
_SWITCHES: dict[str, tuple[object, object]] = {
    "enable_thinking": (False, True),
    "thinking": (False, True),
    "reasoning": (False, True),
    "disable_reasoning": (True, False),
    "thinking_mode": ("disabled", "enabled"),
    "thinking_budget": (0, -1),
}
_SYSTEM_COMMANDS = ("/no_think", "/think")


class ProbeRenderer(Protocol):
    """Renders a chat with these template variables. The result is empty if the template fails."""

    def __call__(self, chat: Chat, **variables: object) -> str: ...


class ThinkingControls:
    """The ways in which one template's thinking can be turned on, off, up or down."""

    def __init__(self, render: ProbeRenderer, probe_chat: Chat) -> None:
        self._render, self._chat = render, probe_chat
        self._switches = [
            name
            for name, values in _SWITCHES.items()
            if _differ(*(render(probe_chat, **{name: each}) for each in values))
        ]

    def variables(self, effort: str, explicit: Mapping[str, Any]) -> dict[str, Any]:
        """Return the template variables for an effort, to go beside the `explicit` ones."""
        if effort != "none" and effort not in _LEVELS:  # Only the template can know this word.
            return {self._level_variable: effort}
        variables = self._switch_variables(on=effort != "none")
        # A switch that is set here could override the caller's own, which may be a level.
        if variables.keys() & explicit.keys() or explicit.get(self._level_variable) == "none":
            variables = {}
        if effort != "none":
            return variables | {self._level_variable: self._nearest_level(effort)}
        if lowest := self._lowest_level:
            variables[self._level_variable] = lowest
        return variables

    def system_command(self, effort: str) -> str | None:
        """Return the text for the system prompt, for a template that has its switch there."""
        if effort == "none" and not self._switches and self._obeys_system_commands:
            return _SYSTEM_COMMANDS[0]
        return None

    def _switch_variables(self, *, on: bool) -> dict[str, Any]:
        # A switch may matter only in chats unlike the probe, so the usual one is the fallback.
        return {name: _SWITCHES[name][on] for name in self._switches or ["enable_thinking"]}

    def _nearest_level(self, level: str) -> str:
        """Return the nearest level that the template accepts. Of two, the higher one is taken."""
        accepted = [each for each in reversed(_LEVELS) if self._prompts_by_level[each]] or [level]
        return min(accepted, key=lambda each: abs(_LEVELS.index(each) - _LEVELS.index(level)))

    @cached_property
    def _lowest_level(self) -> str | None:
        """The level to set for an effort of `none`, or None if the switch alone should act."""
        prompts = self._prompts_by_level
        for level in _LOWEST_LEVELS[:1] if self._switches else _LOWEST_LEVELS:
            # A template that only copies the word into the prompt shows no sign of knowing it.
            if prompts[level] not in ("", prompts[_UNKNOWN_LEVEL].replace(_UNKNOWN_LEVEL, level)):
                return level
        if len(set(prompts.values())) == 1:
            return "none"
        return None if self._switches else self._nearest_level("low")

    @cached_property
    def _level_variable(self) -> str:
        read = (each for each in _LEVEL_VARIABLES if len({*self._render_levels(each).values()}) > 1)
        return next(read, _LEVEL_VARIABLES[0])

    @cached_property
    def _prompts_by_level(self) -> dict[str, str]:
        return self._render_levels(self._level_variable)

    def _render_levels(self, variable: str) -> dict[str, str]:
        switches = self._switch_variables(on=True)
        return {
            level: self._render(self._chat, **switches, **{variable: level})
            for level in {*_LOWEST_LEVELS, *_LEVELS, _UNKNOWN_LEVEL}
        }

    @cached_property
    def _obeys_system_commands(self) -> bool:
        """Whether the commands change more of the prompt than their own text."""
        chats = ([{"role": "system", "content": each}, *self._chat] for each in _SYSTEM_COMMANDS)
        off, on = map(self._render, chats)
        return _differ(off.replace(*_SYSTEM_COMMANDS), on.replace(*_SYSTEM_COMMANDS))


def _differ(one: str, other: str) -> bool:
    """Whether two prompts both rendered, and differently."""
    return bool(one and other) and one != other
