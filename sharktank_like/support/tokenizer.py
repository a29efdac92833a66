"""A model's tokenizer and chat template, in the form that datasets and bundles store."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from sharktank_like.support.chat_template import TemplateFailure, render
from sharktank_like.support.errors import InputError
from sharktank_like.support.files import read_json, read_text
from sharktank_like.support.outputs import write_json
from sharktank_like.support.records import from_json

DEFINITION_FILE, SETTINGS_FILE = "tokenizer.json", "tokenizer_config.json"
_TEMPLATE_FILE, _SPECIAL_TOKENS_FILE = "chat_template.jinja", "special_tokens_map.json"
_SPECIAL_TOKENS = ("bos_token", "eos_token", "unk_token", "pad_token")


@dataclass(frozen=True)
class Tokenizer:
    definition: str
    """The text of a `tokenizer.json`."""
    chat_template: str | None = None
    special_tokens: dict[str, str] = field(default_factory=dict)
    """What the template may refer to, such as `bos_token`."""

    @classmethod
    def from_folder(cls, folder: Path, definition: str | None = None) -> "Tokenizer | None":
        """Reads the files of a Hugging Face folder or a bundle, if it has them."""
        if definition is None and not (folder / DEFINITION_FILE).exists():
            return None
        settings: dict[str, Any] = {}
        for name in (_SPECIAL_TOKENS_FILE, SETTINGS_FILE):
            if (folder / name).exists():
                settings |= read_json(folder / name)
        template = settings.get("chat_template")
        if (folder / _TEMPLATE_FILE).exists():
            template = read_text(folder / _TEMPLATE_FILE)
        elif isinstance(template, list):
            named = from_json(tuple[dict[str, str], ...], template, f"{folder}: chat_template")
            template = {each.get("name"): each.get("template") for each in named}.get("default")
        special_tokens = {
            name: token.get("content") if isinstance(token, dict) else token
            for name in _SPECIAL_TOKENS
            if (token := settings.get(name))
        }
        record = {
            "definition": definition or read_text(folder / DEFINITION_FILE),
            "chat_template": template,
            "special_tokens": special_tokens,
        }
        return from_json(cls, record, f"the tokenizer in {folder}")

    def save(self, folder: Path) -> None:
        (folder / DEFINITION_FILE).write_text(self.definition, encoding="utf-8")
        settings = {**self.special_tokens, "chat_template": self.chat_template}
        write_json(folder / SETTINGS_FILE, settings)

    def encode(self, text: str, *, special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"the text is not valid UTF-8 at character {error.start}") from None
        return self._backend.encode(text, add_special_tokens=special_tokens).ids

    def encode_chat(self, messages: Sequence[Mapping[str, str]], *, reply: bool) -> list[int]:
        """Applies the chat template; with `reply`, it ends where the assistant's turn begins."""
        return self.encode(self._render(messages, reply), special_tokens=False)

    def continuation_decoder(self, prompt: Sequence[int]) -> Callable[[int], str]:
        """Returns a function from each token after `prompt` to the text that it completes.

        A token's text depends on what precedes it, and a character may span several tokens.
        """
        from tokenizers.decoders import DecodeStream

        stream = DecodeStream(list(prompt), skip_special_tokens=True)
        return lambda token: stream.step(self._backend, token) or ""

    @cached_property
    def _backend(self) -> Any:
        import tokenizers

        try:
            backend = tokenizers.Tokenizer.from_str(self.definition)
        except Exception as error:  # the library raises nothing more specific
            raise InputError(f"the model's {DEFINITION_FILE} is damaged: {error}") from None
        backend.no_truncation()
        backend.no_padding()
        return backend

    def _render(self, messages: Sequence[Mapping[str, str]], reply: bool) -> str:
        if self.chat_template is None:
            raise InputError("this model has no chat template; give it a plain prompt")
        variables = {**self.special_tokens, "messages": messages, "add_generation_prompt": reply}
        try:
            return render(self.chat_template, variables)
        except TemplateFailure as error:
            raise InputError(f"the model's chat template failed: {error}") from None
