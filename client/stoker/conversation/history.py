"""A conversation's messages as a value: each change gives a new history, so undoing one is free.

A history as a versioned JSON file.
"""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import msgspec

from stoker.config.paths import StrPath, absolute
from stoker.core.arguments import plain, plain_messages
from stoker_protocol.codec import validate
from stoker_protocol.errors import ConfigError, InvalidRequestError
from stoker_protocol.files import write_private
from stoker_protocol.requests import Message, without_ignored_fields

PlainMessage = dict[str, Any]

_INSTRUCTIONS = ("system", "developer")


@dataclass(frozen=True)
class History:
    messages: tuple[PlainMessage, ...] = ()
    window_start: int = 0
    """Of the messages before this one, the model is shown only its instructions."""
    own_keys: Mapping[str, Any] = field(default_factory=dict)
    """What an app added at the top level of the file that this was loaded from."""

    @classmethod
    def of(cls, system: str | None, messages: Iterable[object] | None) -> Self:
        given = checked(() if messages is None else messages)
        if system is None:
            return cls(given)
        if given and given[0]["role"] in _INSTRUCTIONS:
            reason = "`messages` begins with a system prompt, so `system` cannot be given too"
            raise InvalidRequestError(reason, param="system")
        return cls(checked([{"role": "system", "content": system}]) + given)

    @property
    def window(self) -> dict[int, PlainMessage]:
        """What the model is shown, by its place in `messages`."""
        return {
            at: each
            for at, each in enumerate(self.messages)
            if at >= self.window_start or each["role"] in _INSTRUCTIONS
        }

    @property
    def dropped(self) -> list[PlainMessage]:
        window = self.window
        return [each for at, each in enumerate(self.messages) if at not in window]

    @property
    def turn_starts(self) -> list[int]:
        return [at for at, each in enumerate(self.messages) if each["role"] == "user"]

    def starting_at(self, window_start: int) -> "History":
        return replace(self, window_start=window_start)

    def adding(self, *messages: PlainMessage) -> "History":
        return replace(self, messages=self.messages + messages)

    def asking(self, content: object, tool_results: Mapping[str, object] | None) -> "History":
        new = [] if tool_results is None else self._results(tool_results)
        if content is not None or not new:
            new.append({"role": "user", "content": content})
        return self.adding(*checked(new))

    def unanswered(self) -> "History":
        """Without its last message, if that is an answer."""
        kept = self.messages
        if kept and kept[-1]["role"] == "assistant":
            kept = kept[:-1]
        if all(each["role"] in _INSTRUCTIONS for each in kept):
            raise InvalidRequestError("The conversation has no message to answer yet")
        return replace(self, messages=kept)

    def edited(self, index: int, content: object) -> "History":
        count = len(self.messages)
        if not isinstance(index, int) or not -count <= index < count:
            reason = f"There is no message at {index!r}: the conversation has {count}"
            raise InvalidRequestError(reason, param="index")
        index %= count
        # The calls and the reasoning belong to the answer that is being replaced.
        stale = ("tool_calls", "reasoning_content")
        message = {key: value for key, value in self.messages[index].items() if key not in stale}
        messages = self.messages[:index] + checked([message | {"content": content}])
        window_start = self.window_start if index >= self.window_start else 0
        return replace(self, messages=messages, window_start=window_start)

    def _results(self, results: Mapping[str, object]) -> list[PlainMessage]:
        calls = self.messages[-1].get("tool_calls") if self.messages else None
        ids = [call["id"] for call in calls or ()]
        if not isinstance(results, Mapping) or results.keys() != set(ids):
            reason = "`tool_results` must map the id of each call in the last answer to its result"
            listed = ", ".join(ids) or "none"
            raise InvalidRequestError(f"{reason}. The calls are: {listed}", param="tool_results")
        return [{"role": "tool", "tool_call_id": i, "content": _as_text(results[i])} for i in ids]


class _Chat(msgspec.Struct):
    messages: list[Message]


def checked(messages: Iterable[object]) -> tuple[PlainMessage, ...]:
    """Copy an app's messages as plain data, and refuse any that a request could not carry."""
    copied = plain_messages(messages)
    sent = [*map(without_own_keys, copied)] if isinstance(copied, list) else copied
    validate(without_ignored_fields({"messages": sent}), _Chat)
    return tuple(copied)


def without_own_keys(message: Any) -> Any:
    """What a request carries of a message. Other keys are the app's, and stay in the history."""
    if not isinstance(message, dict):
        return message
    return {key: value for key, value in message.items() if key in Message.__struct_fields__}


def _as_text(result: object) -> str:
    return result if isinstance(result, str) else msgspec.json.encode(plain(result)).decode()


VERSION = 1


class _Versioned(msgspec.Struct):
    version: int


class _Saved(_Versioned):
    messages: list[Any]
    window_start: int = 0


def save_history(history: History, path: StrPath) -> None:
    """Whatever stops this, the file is either the old one or the new one."""
    saved = _Saved(VERSION, list(history.messages), history.window_start)
    document = {"version": VERSION, **history.own_keys, **msgspec.structs.asdict(saved)}
    text = json.dumps(document, ensure_ascii=False, indent=2) + "\n"
    target = absolute(path).resolve()  # A link stays a link.
    target.parent.mkdir(parents=True, exist_ok=True)
    data = text.encode(errors="backslashreplace")  # This gives JSON's escape for a surrogate.
    write_private(target, [data], user_data=True)


def load_history(path: StrPath) -> History:
    source = absolute(path)
    try:
        return _decode(source.read_bytes())
    except (ValueError, RecursionError, msgspec.ValidationError) as cause:
        message = f"{source} cannot be loaded as a conversation: {cause}"
        raise ConfigError(message, path=str(source)) from None


def _decode(data: bytes) -> History:
    document = json.loads(data)
    version = msgspec.convert(document, _Versioned, strict=False).version
    if version != VERSION:
        advice = ". Upgrade Stoker" if version > VERSION else ""
        raise ValueError(f"Its version is {version}, and this Stoker reads {VERSION}{advice}")
    saved = msgspec.convert(document, _Saved, strict=False)
    own_keys = {key: each for key, each in document.items() if key not in _Saved.__struct_fields__}
    history = History(checked(saved.messages), saved.window_start, own_keys)
    if saved.window_start not in (0, *history.turn_starts):
        raise ValueError(f"`window_start` is {saved.window_start}, where no user message is")
    return history
