"""A first completion from a new bundle, as a sign of life."""

from collections.abc import Sequence
from dataclasses import dataclass

from sharktank_like.bundle.folder import Bundle
from sharktank_like.runtime.devices import Placement
from sharktank_like.runtime.llm import LLM, Prompt, encode_prompt
from sharktank_like.support.files import PathLike
from sharktank_like.support.reporting import notice
from sharktank_like.support.tokenizer import Tokenizer

_QUESTION, _OPENING = "What is the capital of France?", "The capital of France is"
_NEW_TOKENS = 32


@dataclass(frozen=True)
class Sample:
    prompt: Prompt
    completion: str | Sequence[int]

    def __str__(self) -> str:
        return f"Prompt:     {self.prompt}\nCompletion: {str(self.completion).strip()}"


def sample_completion(
    folder: PathLike, prompt: Prompt | None, placement: Placement
) -> Sample | None:
    bundle = Bundle(folder)
    manifest, tokenizer = bundle.manifest, Tokenizer.from_folder(bundle.folder)
    lacks_entries = manifest.options.skip_prefill or manifest.options.skip_decode
    if reason := placement.obstacle(manifest) or (
        lacks_entries and "it needs both prefill and decode"
    ):
        notice(f"there is no sample completion: {reason}")
        return None
    chat = prompt is None and tokenizer is not None and tokenizer.chat_template is not None
    if prompt is None:
        prompt = _QUESTION if chat else _OPENING
        tokens = encode_prompt(tokenizer, prompt, chat=chat) if tokenizer else []
        if not 0 < len(tokens) < manifest.max_seq_len or max(tokens) >= manifest.vocabulary_size:
            prompt, chat = [0], False
    room = manifest.max_seq_len - len(encode_prompt(tokenizer, prompt, chat=chat)) + 1
    llm = LLM(folder, device=placement.device, threads=placement.threads)
    return Sample(prompt, llm.generate(prompt, chat=chat, max_new_tokens=min(_NEW_TOKENS, room)))
