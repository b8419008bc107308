"""Turns, tool calls and content parts, from each form's spelling to the one that chat templates read."""

import json
import re
from collections.abc import Iterator
from typing import Any

Message = dict[str, Any]
"""`role`, and `content` as text or, with images, as parts. `weight` is 0 on a turn that is only context."""

_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool")}
_ROLES |= {"human": "user", "gpt": "assistant", "model": "assistant", "function_call": "assistant"}
_ROLES |= {"observation": "tool", "function": "tool"}
_FIRST_ROLE = re.compile(r"""(?is)[\s\[]*\{.*?["'] *(?:role|from) *["']\s*:\s*["'] *(\w*)""")
_SHAREGPT_KEYS = {"from": "role", "value": "content"}
_UNREAD_KEYS = ("image", "images", "audio", "audios", "video", "videos", "train_detail")
"""Other trainers read these in a turn, and a chat template would drop them unnoticed."""


class _Number(str):
    """A JSON number as it was written, since 1.50 in a text field is text."""


def parse_json(text: str) -> Any:
    try:
        return json.loads(text, parse_int=_Number, parse_float=_Number)
    except ValueError as error:
        raise ValueError(f"this is not valid JSON ({error}): {text!r:.60}") from None


def plain(value: Any) -> Any:
    """Outside text fields, numbers are numbers."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [plain(item) for item in value]
    return json.loads(value) if isinstance(value, _Number) else value


def read_text(value: Any, name: str) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int) or not str(value).strip():
        raise ValueError(f"expected text in `{name}`, and found {value!r:.60}")
    return str(value)


def _listed(value: Any, kind: type, name: str) -> list:
    """A table's cell, and many a JSON file, holds a list as JSON text."""
    value = parse_json(value) if isinstance(value, str) else value
    items = [value] if isinstance(value, dict) else value
    if not isinstance(items, list) or not all(isinstance(item, kind) for item in items):
        raise ValueError(f"expected a list of {name}, and found {value!r:.60}")
    return items


def are_messages(*cells: str) -> bool:
    """Whether a table's cells are all meant as messages, even if faulty or, as pandas writes lists, in Python."""
    roles = [found[1].lower() for cell in cells if (found := _FIRST_ROLE.match(cell))]
    return len(roles) == len(cells) and any(role in _ROLES for role in roles)


def read_messages(value: Any) -> list[Message]:
    if not (messages := [_message(fields) for fields in _listed(value, dict, "messages")]):
        raise ValueError("the list of messages is empty")
    return messages


def alpaca_turns(instruction: Any, given: Any, output: Any, history: Any) -> list[Message]:
    asked = "\n".join(read_text(part, "instruction") for part in (instruction, given) if str(part).strip())
    pairs = [*_listed(history or [], list, "[question, answer] pairs"), (asked, output)]
    return [
        {"role": role, "content": read_text(text, name)}
        for pair in pairs
        for role, name, text in zip(("user", "assistant"), ("instruction", "output"), pair, strict=True)
    ]


def read_settings(tools: Any, options: Any) -> dict[str, Any]:
    """A row's arguments for the chat template, from its tools and its `chat_template_kwargs`."""
    options = plain(parse_json(options) if options and isinstance(options, str) else options or {})
    if not isinstance(options, dict):
        raise ValueError("`chat_template_kwargs` must be an object")
    if "chat_template" in options:
        raise ValueError("a row cannot bring a `chat_template` of its own: pass it as --chat_template_path")
    tools = plain(_listed(tools or [], dict, "tools"))
    tools = [{"type": "function", "function": tool} if "name" in tool else tool for tool in tools]
    return ({"tools": tools} if tools else {}) | options


def _message(given: dict[str, Any]) -> Message:
    lowered = ((key.strip().lower(), value) for key, value in given.items() if value is not None)
    fields = {_SHAREGPT_KEYS.get(key, key): value for key, value in lowered}
    role = str(fields.pop("role", "")).strip().lower()
    calls = fields.pop("tool_calls", None) or fields.pop("function_call", None)
    calls = calls or (role == "function_call" and fields.pop("content", None))
    content = fields.pop("content", "" if calls else None)
    if role not in _ROLES or isinstance(content, bool) or not isinstance(content, str | int | list):
        raise ValueError(f"a message needs text in `content` and a `role` in {', '.join(_ROLES)}; found {given!r:.80}")
    message: Message = {"role": _ROLES[role], "content": _parts(content) if isinstance(content, list) else str(content)}
    if calls:
        message["tool_calls"] = [_call(call) for call in plain(_listed(calls, dict, "tool calls"))]
    for name, learned in (("weight", 1), ("loss_weight", 1), ("loss", 1), ("train", 1), ("training", 1), ("masked", 0)):
        if (mark := plain(fields.pop(name, learned))) not in (0, 1):
            raise ValueError(f"a turn's `{name}` must be 0, 1, false or true, and is {mark!r:.20}")
        message |= {} if mark == learned else {"weight": 0}
    if unread := [name for name in _UNREAD_KEYS if fields.get(name)]:
        raise ValueError(f"a turn's `{unread[0]}` is not read: remove it, or give images as parts of `content`")
    return message | plain(fields)


def _call(call: dict[str, Any]) -> dict[str, Any]:
    call = call if "function" in call else {"function": call}
    function = call["function"] if isinstance(call["function"], dict) else {}
    arguments = function.get("arguments", function.get("parameters")) or {}
    arguments = plain(parse_json(arguments)) if isinstance(arguments, str) else arguments
    if not isinstance(function.get("name"), str) or not isinstance(arguments, dict):
        raise ValueError(f"a tool call needs a `name`, and an object as its `arguments`; found {call!r:.80}")
    named = {"id": function["id"]} if "id" in function else {}
    return named | call | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _parts(given: list) -> str | list[dict[str, Any]]:
    parts: list[dict[str, Any]] = []
    for part in _listed(given, dict, "content parts"):
        if part.get("type") in ("text", "input_text", "output_text") and isinstance(part.get("text"), str):
            parts.append({"type": "text", "text": str(part["text"])})
        elif part.get("type") in ("image", "image_url", "input_image"):
            image = next((part[key] for key in ("image_url", "image", "url", "path") if part.get(key)), None)
            parts.append({"type": "image", "image": image})
        else:
            raise ValueError(f"only text and images can be trained on, and a part is {part!r:.60}")
    return parts if any("image" in part for part in parts) else "".join(part["text"] for part in parts)


def image_parts(messages: list[Message]) -> Iterator[dict[str, Any]]:
    return (part for m in messages if isinstance(m["content"], list) for part in m["content"] if "image" in part)


def place_images(messages: list[Message], column: Any) -> None:
    """Give a column's images to the empty image parts and `<image>` tags, or else to the first question."""
    images = parse_json(column) if isinstance(column, str) and column.startswith("[") else column or []
    images = images if isinstance(images, list) else [images]
    texts = [message for message in messages if images and isinstance(message["content"], str)]
    if not any(image_parts(messages)) and not any("<image>" in message["content"] for message in texts):
        for message in [message for message in texts if message["role"] == "user"][:1]:
            message["content"] = "<image>" * len(images) + message["content"]
    for message in texts:
        pieces = message["content"].split("<image>")
        parts = [part for text in pieces for part in ({"type": "image"}, {"type": "text", "text": text})]
        message["content"] = _parts([part for part in parts[1:] if part.get("text") != ""])
    places = [part for part in image_parts(messages) if part["image"] is None]
    if len(places) != len(images):
        raise ValueError(f"it has {len(images)} image(s) in its columns, and {len(places)} place(s) for one")
    for part, image in zip(places, images, strict=True):
        part["image"] = image
