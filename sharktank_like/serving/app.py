"""The routes, the key and the limits."""

import asyncio
import hmac
import time
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any

import prometheus_client
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from sharktank_like.serving.answers import HUNG_UP, Answer
from sharktank_like.serving.bodies import Body, ChatBody, CompletionBody
from sharktank_like.serving.choices import Choice
from sharktank_like.serving.errors import ApiError
from sharktank_like.serving.options import ServeOptions
from sharktank_like.serving.planning import Planner
from sharktank_like.serving.worker import Worker
from sharktank_like.support.errors import InputError

SECONDS_FOR_A_BODY = 30.0
_PLANNING_THREADS = 2  # each may start a process for the chat template


class Api:
    def __init__(
        self, planner: Planner, worker: Worker, names: list[str], options: ServeOptions
    ) -> None:
        """The first of the model's `names` is the one that is shown."""
        self._planner, self._worker, self._names, self._options = planner, worker, names, options
        self._threads, self._created = ThreadPoolExecutor(_PLANNING_THREADS), int(time.time())
        self._sequences = 0
        routes = [
            Route("/health", self._health),
            Route("/metrics", self._metrics),
            Route("/v1/models", self._models),
            Route("/v1/models/{name:path}", self._model),
            Route("/v1/completions", _Endpoint(self, CompletionBody), methods=["POST"]),
            Route("/v1/chat/completions", _Endpoint(self, ChatBody), methods=["POST"]),
        ]
        handlers = dict.fromkeys((ApiError, HTTPException, Exception), _error_response)
        self.app = Starlette(routes=routes, exception_handlers=handlers, lifespan=self._lifespan)

    async def complete(self, kind: type[Body], scope: Scope, receive: Receive, send: Send) -> None:
        request, status, metrics = Request(scope, receive), 500, self._worker.metrics
        try:
            self._require_key(request)
            with self._room_for(1):
                body = kind.model_validate_json(await self._read(request))
                self._require_model(body.model)
                with self._room_for(body.sequence_count, held=1):
                    loop = asyncio.get_running_loop()
                    choices = await loop.run_in_executor(self._threads, self._plan, body)
                    answer = Answer(body, choices, self._names[0])
                    status = await answer.send(self._worker, scope, receive, send)
        except (ApiError, ValueError) as error:
            status = (refusal := ApiError.of(error)).status
            await _error_response(request, refusal)(scope, receive, send)
        finally:
            metrics.responses.labels(status).inc()

    def _plan(self, body: Any) -> list[Choice]:
        is_chat = isinstance(body, ChatBody)
        return self._planner.chat(body) if is_chat else self._planner.completion(body)

    @asynccontextmanager
    async def _lifespan(self, _: Starlette) -> AsyncIterator[None]:
        running = asyncio.create_task(self._worker.run())
        yield
        running.cancel()
        with suppress(asyncio.CancelledError):
            await running
        self._threads.shutdown()

    async def _health(self, _: Request) -> Response:
        self._worker.require_alive()
        return JSONResponse({"status": "ok"})

    async def _metrics(self, request: Request) -> Response:
        self._require_key(request)
        text = prometheus_client.generate_latest(self._worker.metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_PLAIN_0_0_4)

    async def _models(self, request: Request) -> Response:
        self._require_key(request)
        return JSONResponse({"object": "list", "data": [self._describe_model()]})

    async def _model(self, request: Request) -> Response:
        self._require_key(request)
        self._require_model(request.path_params["name"])
        return JSONResponse(self._describe_model())

    def _describe_model(self) -> dict[str, Any]:
        record = {"id": self._names[0], "object": "model", "created": self._created}
        return record | {"owned_by": "sharktank-like", "max_model_len": self._planner.context}

    def _require_key(self, request: Request) -> None:
        if (key := self._options.api_key) is None:
            return
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        is_right = hmac.compare_digest(given.strip().encode("latin-1"), key.encode())
        if scheme.lower() != "bearer" or not is_right:
            raise ApiError(401, "the API key is missing or wrong", code="invalid_api_key")

    def _require_model(self, name: str | None) -> None:
        if name is not None and name not in self._names:
            message = f"there is no model {name[:200]!r} here, only {self._names[0]!r}"
            raise ApiError(404, message, "model", "model_not_found")

    @contextmanager
    def _room_for(self, count: int, held: int = 0) -> Iterator[None]:
        """Only the event loop counts, so it takes no lock."""
        most, more = self._options.max_queue, count - held
        if count > most:
            raise InputError(f"this asks for {count:,} choices, and the limit is {most:,}")
        if self._sequences + more > most:
            raise ApiError(429, f"the queue of {most:,} is full; try again", code="queue_full")
        self._sequences += more
        try:
            yield
        finally:
            self._sequences -= more

    async def _read(self, request: Request) -> bytearray:
        data, most = bytearray(), self._options.max_body_bytes
        too_large = ApiError(413, f"the body is over the limit of {most:,} bytes")
        if int(request.headers.get("content-length", 0)) > most:
            raise too_large
        try:
            async with asyncio.timeout(SECONDS_FOR_A_BODY):
                async for part in request.stream():
                    data += part
                    if len(data) > most:
                        raise too_large
        except TimeoutError:
            raise ApiError(408, f"the body took over {SECONDS_FOR_A_BODY:g} seconds") from None
        except ClientDisconnect:
            raise ApiError(HUNG_UP, "the client has hung up") from None
        return data


class _Endpoint:
    """An ASGI application, so that a request's place in the queue lasts as long as its response."""

    def __init__(self, api: Api, kind: type[Body]) -> None:
        self._api, self._kind = api, kind

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._api.complete(self._kind, scope, receive, send)


def _error_response(_: Request, error: Exception) -> Response:
    headers = None
    if isinstance(error, HTTPException):
        headers, error = error.headers, ApiError(error.status_code, error.detail)
    refusal = ApiError.of(error)
    usual = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(refusal.status)
    return JSONResponse(refusal.to_json(), refusal.status, headers or usual)
