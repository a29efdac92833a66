"""A model's tokenizer and chat template, in the form that datasets and bundles store."""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from sharktank_like.support.chat_template import TemplateFailure, render
from sharktank_like.support.control_tokens import TypedTokens
from sharktank_like.support.detokenizer import ChannelDetokenizer, Detokenizer
from sharktank_like.support.errors import InputError
from sharktank_like.support.files import read_json, read_text
from sharktank_like.support.outputs import write_json
from sharktank_like.support.records import from_json

DEFINITION_FILE, SETTINGS_FILE = "tokenizer.json", "tokenizer_config.json"
TEMPLATE_FILES = {
    "default": "chat_template.jinja",
    "tool_use": "additional_chat_templates/tool_use.jinja",
}
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


@dataclass(frozen=True)
class Tokenizer:
    definition: str
    """The text of a `tokenizer.json`."""
    chat_template: str | None = None
    special_tokens: dict[str, str] = field(default_factory=dict)
    """What the template may refer to, such as `bos_token`."""
    tool_use_template: str | None = None
    """For a chat with tools, if the model has a template of its own for that."""
    chat_control_tokens: tuple[str, ...] | None = None
    """Which ordinary added tokens structure a chat. By default, those that the template holds."""

    @classmethod
    def from_folder(cls, folder: Path) -> "Tokenizer | None":
        """Reads what `save` wrote, if anything."""
        if not (folder / DEFINITION_FILE).exists():
            return None
        settings = read_json(folder / SETTINGS_FILE) if (folder / SETTINGS_FILE).exists() else {}
        return cls.from_settings(read_text(folder / DEFINITION_FILE), settings, folder)

    @classmethod
    def from_settings(cls, definition: str, settings: dict[str, Any], folder: Path) -> "Tokenizer":
        """`settings` are those of a `tokenizer_config.json` in `folder`."""
        templates = _read_templates(folder, settings.get("chat_template"))
        record = {
            "definition": definition,
            "chat_template": templates.get("default"),
            "special_tokens": {
                name: token.get("content") if isinstance(token, dict) else token
                for name, token in settings.items()
                if name.endswith("_token") and token and isinstance(token, str | dict)
            },
            "tool_use_template": templates.get("tool_use"),
            "chat_control_tokens": settings.get("chat_control_tokens"),
        }
        return from_json(cls, record, f"the tokenizer in {folder}")

    def save(self, folder: Path) -> None:
        (folder / DEFINITION_FILE).write_text(self.definition, encoding="utf-8")
        settings: dict[str, Any] = {**self.special_tokens, "chat_template": self.chat_template}
        if self.tool_use_template is not None:
            named = {"default": self.chat_template, "tool_use": self.tool_use_template}
            settings["chat_template"] = [{"name": n, "template": t} for n, t in named.items() if t]
        if self.chat_control_tokens is not None:
            settings["chat_control_tokens"] = self.chat_control_tokens
        write_json(folder / SETTINGS_FILE, settings)

    def encode(self, text: str, *, special_tokens: bool = True) -> list[int]:
        _require_unicode(text)
        return self.backend.encode(text, add_special_tokens=special_tokens).ids

    def encode_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        reply: bool = True,
        tools: Sequence[Any] | None = None,
        documents: Sequence[Any] | None = None,
        parse_special: bool = False,
        acting: Collection[str] = (),
    ) -> list[int]:
        """Applies the chat template; with `reply`, it ends where the assistant's turn begins.

        Control tokens in what is given stay text, unless `parse_special`, or they are `acting`.
        """
        template = self.template_for(tools)
        given = {"messages": list(map(_tidied, messages)), "tools": tools, "documents": documents}
        control_tokens = set() if parse_special else {*self._control_tokens(template)} - {*acting}
        typed = TypedTokens(control_tokens, template + json.dumps(given, ensure_ascii=False))
        marked = {name: typed.mark(value) for name, value in given.items()}
        try:
            text = render(template, self.special_tokens | marked | {"add_generation_prompt": reply})
        except TemplateFailure as error:
            raise InputError(f"the model's chat template failed: {error}") from None
        _require_unicode(text)
        return typed.encode(text, self.backend)

    def template_for(self, tools: Sequence[Any] | None) -> str:
        template = (tools is not None and self.tool_use_template) or self.chat_template
        if template is None:
            raise InputError("this model has no chat template; give it a plain prompt")
        return template

    def decode(self, tokens: Sequence[int]) -> str:
        """Without special tokens."""
        return self.backend.decode(list(tokens))

    def detokenizer(self, prompt: Sequence[int]) -> Detokenizer:
        return Detokenizer(self.backend, prompt)

    def reply_detokenizer(self, shown: Collection[int] = ()) -> Detokenizer:
        """For the assistant's turn in a chat. `shown` are the special tokens to keep."""
        if ChannelDetokenizer.CHANNEL in (self.chat_template or ""):
            return ChannelDetokenizer(self.backend, shown)
        return Detokenizer(self.backend, [], shown)

    @cached_property
    def backend(self) -> Any:
        return parse_definition(self.definition)

    def _control_tokens(self, template: str) -> list[str]:
        listed = template if self.chat_control_tokens is None else self.chat_control_tokens
        return [
            token.content
            for token in self.backend.get_added_tokens_decoder().values()
            if token.special or (token.content in listed and not token.content.isspace())
        ]


def saved_files(folder: Path, *other_settings: str) -> set[str]:
    """The tokenizer's files in a folder, if `save` wrote them. Other tools write more settings."""
    try:
        settings = read_json(folder / SETTINGS_FILE)
    except InputError:
        return set()
    others = {name for name in settings if not name.endswith("_token")} - {"chat_control_tokens"}
    is_ours = others == {"chat_template", *other_settings}
    return {DEFINITION_FILE, SETTINGS_FILE} if is_ours else set()


def parse_definition(definition: str) -> Any:
    import tokenizers

    try:
        backend = tokenizers.Tokenizer.from_str(definition)
    except Exception as error:  # the library raises nothing more specific
        raise InputError(f"the model's {DEFINITION_FILE} is damaged: {error}") from None
    backend.no_truncation()
    backend.no_padding()
    return backend


def _read_templates(folder: Path, in_settings: object) -> dict[Any, Any]:
    """By name. Files come before the settings."""
    paths = {name: folder / file for name, file in TEMPLATE_FILES.items()}
    if in_files := {name: read_text(path) for name, path in paths.items() if path.exists()}:
        return in_files
    if isinstance(in_settings, list):
        named = from_json(tuple[dict[str, str], ...], in_settings, f"{folder}: chat_template")
        return {each.get("name"): each.get("template") for each in named}
    return in_settings if isinstance(in_settings, dict) else {"default": in_settings}


def _tidied(message: Mapping[str, Any]) -> dict[str, Any]:
    """Templates expect no nulls, and look for reasoning under either of two names."""
    tidy = {key: value for key, value in message.items() if value is not None}
    reasoning = next((tidy[key] for key in _REASONING_KEYS if key in tidy), None)
    if reasoning is None:
        return tidy
    return {"thinking": reasoning, **tidy, "reasoning_content": reasoning}


def _require_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"the text is not valid UTF-8 at character {error.start}") from None
