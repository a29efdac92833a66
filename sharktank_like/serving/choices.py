"""Writes a request's deltas as one of OpenAI's choices: in chunks, and whole."""

import secrets
import string
from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import Any

from sharktank_like.runtime.request import Delta, Request
from sharktank_like.runtime.sampling import Logprob
from sharktank_like.serving.spelling import Spelling
from sharktank_like.serving.tool_calls import Splitter

Json = dict[str, Any]


class Choice(ABC):
    def __init__(self, request: Request, spelling: Spelling) -> None:
        self.request, self._spelling = request, spelling
        self._chunks: list[Json] = []

    def add(self, delta: Delta) -> Json | None:
        """The chunk for it, unless that would say nothing."""
        if self._chunks and not (delta.text or delta.logprob or delta.is_last):
            return None
        self._chunks.append(self._chunk(delta))
        return self._chunks[-1]

    @abstractmethod
    def whole(self) -> Json: ...

    @abstractmethod
    def _chunk(self, delta: Delta) -> Json: ...

    def _all_logprobs(self) -> Json | None:
        parts = [chunk["logprobs"] for chunk in self._chunks]
        return parts[0] and {key: [x for part in parts for x in part[key]] for key in parts[0]}


class TextChoice(Choice):
    def __init__(self, request: Request, spelling: Spelling, prompt: str, *, echo: bool) -> None:
        super().__init__(request, spelling)
        self._prompt, self._echo, self._offset = prompt, echo, 0 if echo else len(prompt)

    def whole(self) -> Json:
        text = "".join(chunk["text"] for chunk in self._chunks)
        return self._chunks[-1] | {"text": text, "logprobs": self._all_logprobs()}

    def _chunk(self, delta: Delta) -> Json:
        request, echoes = self.request, self._echo and not self._chunks
        chunk: Json = {"text": self._prompt * echoes + delta.text, "logprobs": None}
        if request.top_logprobs is not None:
            # Nothing predicts the first token.
            rows = [self._row(request.tokens[0], None)] if echoes else []
            scored = [*(request.prompt_logprobs if echoes else ()), delta.logprob]
            rows += [self._row(each.token, each) for each in scored if each]
            keys = "tokens", "token_logprobs", "top_logprobs", "text_offset"
            chunk["logprobs"] = {key: [row[n] for row in rows] for n, key in enumerate(keys)}
        return chunk | {"finish_reason": delta.finish_reason}

    def _row(self, token: int, logprob: Logprob | None) -> tuple[Any, ...]:
        name, offset = self._spelling.name(token), self._offset
        self._offset += self._spelling.characters(token)
        if logprob is None:
            return name, None, None, offset
        top: dict[str, float] = {}
        for other, value in (*logprob.alternatives, (token, logprob.value)):
            top.setdefault(self._spelling.name(other), value)
        return name, logprob.value, top, offset


class ChatChoice(Choice):
    def __init__(
        self,
        request: Request,
        spelling: Spelling,
        splitter: Splitter | None = None,
        names: Collection[str] = (),
    ) -> None:
        """The last two are for a reply that may call tools."""
        super().__init__(request, spelling)
        self._splitter, self._names = splitter, names

    def whole(self) -> Json:
        last = self._chunks[-1]
        text = "".join(chunk["delta"].get("content") or "" for chunk in self._chunks)
        message: Json = {"role": "assistant", "content": text, "refusal": None}
        if calls := last["delta"].get("tool_calls"):
            message["content"] = text if text.strip() else None
            message["tool_calls"] = [{k: v for k, v in c.items() if k != "index"} for c in calls]
        logprobs = self._all_logprobs()
        return {"message": message, "logprobs": logprobs, "finish_reason": last["finish_reason"]}

    def _chunk(self, delta: Delta) -> Json:
        change: Json = {} if self._chunks else {"role": "assistant"}
        text, reason = delta.text, delta.finish_reason and str(delta.finish_reason)
        if self._splitter:
            text = self._splitter.add(text)
            if delta.is_last:
                calls = self._splitter.form.parse(self._splitter.calls)
                if calls and all(name in self._names for name, _ in calls):
                    change["tool_calls"] = [_call(n, *call) for n, call in enumerate(calls)]
                    reason = "tool_calls" if reason == "stop" else reason
                else:
                    text += self._splitter.rest() + self._splitter.calls
        if text or not self._chunks:
            change["content"] = text
        logprobs = None
        if self.request.top_logprobs is not None:
            scored = delta.logprob if delta.token is not None else None
            logprobs = {"content": [self._entry(scored)] if scored else []}
        return {"delta": change, "logprobs": logprobs, "finish_reason": reason}

    def _entry(self, logprob: Logprob) -> Json:
        def describe(token: int, value: float) -> Json:
            spelled = list(self._spelling.bytes_of(token))
            return {"token": self._spelling.name(token), "logprob": value, "bytes": spelled}

        top = [describe(*alternative) for alternative in logprob.alternatives]
        return describe(logprob.token, logprob.value) | {"top_logprobs": top}


def _call(index: int, name: str, arguments: str) -> Json:
    """Mistral's templates take only ids of nine letters and digits."""
    identifier = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
    function = {"name": name, "arguments": arguments}
    return {"index": index, "id": identifier, "type": "function", "function": function}
