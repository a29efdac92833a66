"""Sends a job's deltas to its client: as events while they come, or as one object."""

import asyncio
import json
import time
import uuid
from collections.abc import AsyncIterator, Sequence
from typing import Any

from starlette.responses import JSONResponse
from starlette.types import Receive, Scope, Send

from sharktank_like.serving.bodies import Body, ChatBody
from sharktank_like.serving.choices import Choice, Json
from sharktank_like.serving.errors import ApiError, SchemaError
from sharktank_like.serving.worker import Job, Worker

HUNG_UP = 499
"""Nobody gets this status. It is counted, as nginx counts it."""
_EVENT_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]


class Answer:
    def __init__(self, body: Body, choices: Sequence[Choice], model: str) -> None:
        self._body, self._choices, is_chat = body, choices, isinstance(body, ChatBody)
        kind = "chat.completion" + ".chunk" * body.stream if is_chat else "text_completion"
        self._head = {
            "id": f"{'chat' * is_chat}cmpl-{uuid.uuid4().hex}",
            "object": kind,
            "created": int(time.time()),
            "model": model,
        }

    async def send(self, worker: Worker, scope: Scope, receive: Receive, send: Send) -> int:
        """Returns the status. An error is raised, unless the stream has begun."""
        job = worker.submit([choice.request for choice in self._choices])
        watcher = asyncio.create_task(_fail_on_hang_up(job, receive))
        try:
            if self._body.stream:
                return await self._stream(job, send)
            async for _ in self._chunks(job):
                pass
        finally:
            watcher.cancel()
            worker.withdraw(job)
        choices = [{"index": n, **choice.whole()} for n, choice in enumerate(self._choices)]
        whole = self._head | {"choices": choices, "usage": self._usage()}
        await JSONResponse(whole)(scope, receive, send)
        return 200

    async def _stream(self, job: Job, send: Send) -> int:
        events: list[Json] = []

        async def flush(ending: str = "") -> None:
            text = "".join(f"data: {json.dumps(data)}\n\n" for data in events) + ending
            events.clear()
            await send(
                {"type": "http.response.body", "body": text.encode(), "more_body": not ending}
            )

        await send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
        status, counts = 200, self._body.stream_options.include_usage
        head = self._head | ({"usage": None} if counts else {})
        try:
            async for chunk in self._chunks(job):
                events += [head | {"choices": [chunk]}] if chunk else []
                if events and job.deltas.empty():  # tokens that came together leave together
                    await flush()
            if counts:
                events.append(head | {"choices": [], "usage": self._usage()})
        except ApiError as error:
            status = error.status
            events.append(error.to_json())
        await flush("data: [DONE]\n\n")
        return status

    async def _chunks(self, job: Job) -> AsyncIterator[Json | None]:
        """One for each delta, or None where that says nothing."""
        unfinished = len(self._choices)
        while unfinished:
            number, delta = await job.deltas.get()
            if (error := delta.error) is not None:
                status = 400 if isinstance(error, SchemaError) else 500
                raise error if isinstance(error, ApiError) else ApiError(status, str(error))
            unfinished -= delta.is_last
            chunk = self._choices[number].add(delta)
            yield chunk and {"index": number, **chunk}

    def _usage(self) -> dict[str, Any]:
        requests = [choice.request for choice in self._choices]
        prompts = requests[:: self._body.n]
        given, new = sum(r.prompt_length for r in prompts), sum(len(r.new_tokens) for r in requests)
        return {
            "prompt_tokens": given,
            "completion_tokens": new,
            "total_tokens": given + new,
            "prompt_tokens_details": {"cached_tokens": sum(r.reused for r in prompts)},
        }


async def _fail_on_hang_up(job: Job, receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    job.fail(ApiError(HUNG_UP, "the client has hung up"))
