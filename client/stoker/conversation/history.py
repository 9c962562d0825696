"""A conversation's message history, and its versioned JSON file."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import msgspec

from stoker.config.paths import StrPath, absolute
from stoker.core.arguments import to_plain, to_plain_messages
from stoker_protocol.codec import validate
from stoker_protocol.errors import ConfigError, InvalidRequestError
from stoker_protocol.files import write_private
from stoker_protocol.messages import Id
from stoker_protocol.options import AnswerName
from stoker_protocol.requests import Message, without_ignored_fields

PlainMessage = dict[str, Any]

_SYSTEM_ROLES = ("system", "developer")


class PendingAnswer(msgspec.Struct, frozen=True, omit_defaults=True):
    """Names a durable answer that has not been read to its end."""

    name: AnswerName
    id: Id
    content_offset: int = 0
    reasoning_offset: int = 0
    """If the answer continues a message, the offsets say where in that message it starts."""


@dataclass(frozen=True)
class History:
    """An immutable list of messages. A change returns a new history, so a rollback is free."""

    messages: tuple[PlainMessage, ...] = ()
    window_start: int = 0
    """Where the sliding window starts. Of earlier messages, only system prompts are sent."""
    extra_keys: Mapping[str, Any] = field(default_factory=dict)
    """The top-level keys that an app added to the file that this was loaded from."""
    pending_answer: PendingAnswer | None = None
    """The answer that will take the place of the last message. A change of messages drops it."""
    excerpts: tuple[str, ...] = ()
    """Texts that the prompt has in front of the last user message. They are never saved."""

    @classmethod
    def of(cls, system: str | None, messages: Iterable[object] | None) -> Self:
        given = validate_messages(() if messages is None else messages)
        if system is None:
            return cls(given)
        if given and given[0]["role"] in _SYSTEM_ROLES:
            reason = "`messages` begins with a system prompt, so `system` cannot be given too"
            raise InvalidRequestError(reason, param="system")
        return cls(validate_messages([{"role": "system", "content": system}]) + given)

    @property
    def window(self) -> dict[int, PlainMessage]:
        """The messages to send to the model, by their index in `messages`."""
        return {
            i: each
            for i, each in enumerate(self.messages)
            if i >= self.window_start or each["role"] in _SYSTEM_ROLES
        }

    @property
    def prompt(self) -> list[PlainMessage]:
        """The window as a request has it: with the excerpts, and without the app's own keys."""
        sent = {i: without_extra_keys(each) for i, each in self.window.items()}
        if self.excerpts:
            question = sent[self.turn_starts[-1]]
            text, content = "".join(f"{each}\n\n" for each in self.excerpts), question["content"]
            is_text = isinstance(content, str)
            question["content"] = (
                text + content if is_text else [{"type": "text", "text": text}, *content]
            )
        return list(sent.values())

    @property
    def system(self) -> str | None:
        has_system = self.messages and self.messages[0]["role"] in _SYSTEM_ROLES
        return text_of(self.messages[0]) if has_system else None

    @property
    def dropped(self) -> list[PlainMessage]:
        window = self.window
        return [each for i, each in enumerate(self.messages) if i not in window]

    @property
    def turn_starts(self) -> list[int]:
        return [i for i, each in enumerate(self.messages) if each["role"] == "user"]

    def with_window_start(self, window_start: int) -> "History":
        return replace(self, window_start=window_start)

    def with_system(self, system: str | None) -> "History":
        """Replace, add or remove the first message, and keep the rest of the chat."""
        old = self.messages[:1] if self.system is not None else ()
        first = old[0] if old else {"role": "system"}
        new = () if system is None else validate_messages([first | {"content": system}])
        window_start = self.window_start and self.window_start + len(new) - len(old)
        return replace(self, messages=new + self.messages[len(old) :], window_start=window_start)

    def with_excerpts(self, excerpts: object) -> "History":
        if excerpts is None:
            return self
        is_one = isinstance(excerpts, str)
        texts = validate(
            to_plain({"excerpts": [excerpts] if is_one else excerpts}), _Excerpts
        ).excerpts
        if texts and not self.turn_starts:
            raise InvalidRequestError("`excerpts` need a user message", param="excerpts")
        return replace(self, excerpts=tuple(texts))

    def with_metadata(self, updates: Mapping[int, Mapping[str, Any]]) -> "History":
        """Add to the `metadata` of the messages at these indices."""
        if not updates:
            return self
        messages = [
            each | {"metadata": {**metadata_of(each), **updates[i]}} if i in updates else each
            for i, each in enumerate(self.messages)
        ]
        return replace(self, messages=tuple(messages))

    def with_answer(self) -> "History":
        """End with an answer, even an empty one, as many chat templates need roles to alternate."""
        if self.messages and self.messages[-1]["role"] in ("user", "tool"):
            return self.with_appended({"role": "assistant", "content": ""})
        return self

    def with_last(self, message: PlainMessage) -> "History":
        """Replace the last message."""
        return replace(self, messages=(*self.messages[:-1], message), pending_answer=None)

    def with_appended(self, *messages: PlainMessage) -> "History":
        return replace(self, messages=self.messages + messages, pending_answer=None)

    def with_input(self, content: object, tool_results: Mapping[str, object] | None) -> "History":
        """Append tool results, a user message, or both."""
        new = [] if tool_results is None else self._tool_messages(tool_results)
        if content is not None or not new:
            new.append({"role": "user", "content": content})
        excerpts = self.excerpts if content is None else ()
        return replace(self.with_appended(*validate_messages(new)), excerpts=excerpts)

    def to_continue(self) -> "History":
        """Check that the last message is an answer that can go on, and make it plain text."""
        last = self.messages[-1] if self.messages else {}
        if last.get("role") != "assistant" or last.get("tool_calls"):
            reason = "Only an answer without tool calls can be continued, and it must come last"
            raise InvalidRequestError(reason, param="continue_final_message")
        return self.with_last(last | {"content": text_of(last)})

    def before_pending(self, pending: PendingAnswer) -> "History":
        """Remove from the last message all that the pending answer wrote."""
        last = self.messages[-1]
        start = _without_answer_keys(last) | {"content": text_of(last)[: pending.content_offset]}
        if pending.reasoning_offset:
            start["reasoning_content"] = (last.get("reasoning_content") or "")[
                : pending.reasoning_offset
            ]
        return self.with_last(start)

    def without_answer(self) -> "History":
        """Remove the last message if it is an answer."""
        kept = self.messages
        if kept and kept[-1]["role"] == "assistant":
            kept = kept[:-1]
        if all(each["role"] in _SYSTEM_ROLES for each in kept):
            raise InvalidRequestError("The conversation has no message to answer yet")
        return replace(self, messages=kept, pending_answer=None)

    def with_edit(self, index: int, content: object) -> "History":
        """Replace one message's content, and remove all later messages."""
        index = self.position(index)
        message = _without_answer_keys(self.messages[index]) | {"content": content}
        return replace(
            self,
            messages=self.messages[:index] + validate_messages([message]),
            window_start=self.window_start if index >= self.window_start else 0,
            pending_answer=None,
            excerpts=self.excerpts if self.excerpts and index > self.turn_starts[-1] else (),
        )

    def position(self, index: int) -> int:
        """Check an index of `messages`, and count it from the start."""
        count = len(self.messages)
        if not isinstance(index, int) or not -count <= index < count:
            reason = f"There is no message at {index!r}: the conversation has {count}"
            raise InvalidRequestError(reason, param="index")
        return index % count

    def _tool_messages(self, results: Mapping[str, object]) -> list[PlainMessage]:
        calls = self.messages[-1].get("tool_calls") if self.messages else None
        ids = [call["id"] for call in calls or ()]
        if not isinstance(results, Mapping) or results.keys() != set(ids):
            reason = "`tool_results` must map the id of each call in the last answer to its result"
            listed = ", ".join(ids) or "none"
            raise InvalidRequestError(f"{reason}. The calls are: {listed}", param="tool_results")
        return [{"role": "tool", "tool_call_id": i, "content": _as_text(results[i])} for i in ids]


class _MessageList(msgspec.Struct):
    """Wraps messages for validation, so that an error's path starts with `messages`."""

    messages: list[Message]


class _Excerpts(msgspec.Struct):
    """Wraps excerpts for validation, so that an error's path starts with `excerpts`."""

    excerpts: list[str]


def validate_messages(messages: Iterable[object]) -> tuple[PlainMessage, ...]:
    """Copy an app's messages as plain data. Raises if a request could not carry one of them."""
    copied = to_plain_messages(messages)
    sent = [*map(without_extra_keys, copied)] if isinstance(copied, list) else copied
    validate(without_ignored_fields({"messages": sent}), _MessageList)
    return tuple(copied)


def without_extra_keys(message: Any) -> Any:
    """Remove the keys that an app added to a message. They stay in the history, unsent."""
    if not isinstance(message, dict):
        return message
    return {key: value for key, value in message.items() if key in Message.__struct_fields__}


def _without_answer_keys(message: PlainMessage) -> PlainMessage:
    """Remove the calls and the reasoning, which belong to an answer that is being replaced."""
    return {
        k: value for k, value in message.items() if k not in ("tool_calls", "reasoning_content")
    }


def text_of(message: PlainMessage) -> str:
    content = message.get("content") or ""
    return (
        content if isinstance(content, str) else "".join(each.get("text", "") for each in content)
    )


def metadata_of(owner: Mapping[str, Any]) -> dict[str, Any]:
    """Return a message's or a file's `metadata`, unless the app keeps no dict under that key."""
    return metadata if isinstance(metadata := owner.get("metadata"), dict) else {}


def to_metadata(metadata: object) -> dict[str, Any]:
    """Copy an app's metadata as it will be after a save and a load."""
    try:
        copied = json.loads(json.dumps(to_plain(metadata), allow_nan=False))
        return msgspec.convert(copied, dict[str, Any])
    except (TypeError, ValueError) as cause:
        reason = f"`metadata` must be a dict that JSON can hold: {cause}"
        raise InvalidRequestError(reason, param="metadata") from None


def _as_text(result: object) -> str:
    return result if isinstance(result, str) else msgspec.json.encode(to_plain(result)).decode()


VERSION = 1
# This is a key of the unfinished message, so that it lapses when any program changes the chat.
_PENDING_KEY = "stoker_pending_answer"


class _FileHeader(msgspec.Struct):
    """The part of a history file that every version has."""

    version: int


class _HistoryFile(_FileHeader):
    """The contents of a history file in the current version."""

    messages: list[Any]
    window_start: int = 0


def save_history(history: History, metadata: Mapping[str, Any], path: StrPath) -> None:
    """Write the history atomically, so that a failure leaves the old file intact."""
    saved = _HistoryFile(VERSION, list(history.messages), history.window_start)
    if pending := history.pending_answer:
        saved.messages[-1] = saved.messages[-1] | {_PENDING_KEY: msgspec.to_builtins(pending)}
    app_keys = dict(history.extra_keys)
    if metadata or metadata_of(app_keys):
        app_keys["metadata"] = to_metadata(metadata)
    document = {"version": VERSION, **app_keys, **msgspec.structs.asdict(saved)}
    text = json.dumps(document, ensure_ascii=False, indent=2) + "\n"
    target = absolute(path).resolve()  # Write through a symlink instead of replacing it.
    target.parent.mkdir(parents=True, exist_ok=True)
    data = text.encode(errors="backslashreplace")  # A lone surrogate becomes its JSON escape.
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
    version = msgspec.convert(document, _FileHeader, strict=False).version
    if version != VERSION:
        advice = ". Upgrade Stoker" if version > VERSION else ""
        raise ValueError(f"Its version is {version}, and this Stoker reads {VERSION}{advice}")
    saved = msgspec.convert(document, _HistoryFile, strict=False)
    extra_keys = {
        key: each for key, each in document.items() if key not in _HistoryFile.__struct_fields__
    }
    history = History(validate_messages(saved.messages), saved.window_start, extra_keys)
    if saved.window_start not in (0, *history.turn_starts):
        raise ValueError(f"`window_start` is {saved.window_start}, where no user message is")
    last = history.messages[-1] if history.messages else {}
    if _PENDING_KEY in last and last["role"] == "assistant":
        history.without_answer()  # This raises if there is nothing to answer.
        pending = msgspec.convert(last.pop(_PENDING_KEY), PendingAnswer)
        return replace(history, pending_answer=pending)
    return history
