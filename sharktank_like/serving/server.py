"""Puts the parts together, and listens until a signal comes."""

import ipaddress
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import uvicorn

from sharktank_like.bundle.export_options import ExportOptions
from sharktank_like.bundle.folder import Bundle, is_bundle
from sharktank_like.bundle.pools import CACHE, Pool
from sharktank_like.runtime.calls import PADDING_PAGE, Engine, Limits
from sharktank_like.runtime.devices import Placement
from sharktank_like.runtime.llm import open_engine
from sharktank_like.runtime.pages import PagedCache, pages_to_hold
from sharktank_like.runtime.scheduler import Scheduler
from sharktank_like.runtime.speculation import Speculation
from sharktank_like.serving.app import Api
from sharktank_like.serving.options import ServeOptions
from sharktank_like.serving.planning import Planner
from sharktank_like.serving.worker import Worker
from sharktank_like.support import launcher
from sharktank_like.support.errors import InputError
from sharktank_like.support.reporting import notice

SECONDS_TO_READ = 60
"""A client that reads nothing for so long is dropped, lest it hold up the shutdown."""
_LEAST_RUNNING = 8
_SECONDS_OF_KEEP_ALIVE = 75  # longer than clients keep a connection, so that they close it


def serve(
    source: str, options: ServeOptions, placement: Placement, announce: Callable[[str, str], None]
) -> None:
    """`announce` gets the model's name and the API's address, once requests can come."""
    if launcher.process_number() > 0:
        _follow(open_engine(source, placement))
        return
    # A port that is taken is reported before a model is loaded.
    with listen(options) as listener, _leading(open_engine(source, placement)) as engine:
        server = make_server(engine, source, options, placement)
        with _on_signals(lambda: setattr(server, "should_exit", True)):
            announce(names_of(source, options)[0], url_of(listener))
            server.run([listener])


@contextmanager
def _leading(engine: Engine) -> Iterator[Engine]:
    if launcher.process_count() == 1:
        yield engine
        return
    from sharktank_like.runtime import leading  # which imports torch

    with leading.joined(engine) as own:
        yield (leader := leading.Leader(own))
        leader.dismiss()


def _follow(engine: Engine) -> None:
    """A signal comes to every process, and the first has requests to finish."""
    from sharktank_like.runtime import leading

    with leading.joined(engine) as own, _on_signals(lambda: None):
        leading.follow(own)


def listen(options: ServeOptions) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(options.host, options.port)[0]
        listener = socket.create_server(address, family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot listen on {options.host}, port {options.port}: {error}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # each token leaves at once
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * SECONDS_TO_READ)
    if options.api_key is None and not ipaddress.ip_address(address[0]).is_loopback:
        notice(f"anyone who reaches {options.host} can use the model, as there is no --api-key")
    return listener


def url_of(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"


def names_of(source: str, options: ServeOptions) -> list[str]:
    """What clients may call the model."""
    if options.model_name:
        return [options.model_name]
    own = Bundle(source).manifest.model_name if is_bundle(source) else source
    return [name for name in (own, Path(source).absolute().name, source) if name]


def _plan_cache(limits: Limits, pages: int, running: int) -> tuple[dict[Pool, int], int]:
    """Each pool's size, and the longest sequence that fits."""
    usable, alone = pages - (PADDING_PAGE + 1), pages_to_hold(limits, [limits.max_seq_len])
    if usable < 1:
        raise InputError("the cache needs two pages at least, as one is for padding")
    # States and windows do not grow with a sequence. Their second half keeps prefixes.
    fixed = {pool: 2 * running * count for pool, count in alone.items() if pool != CACHE}
    sizes = {pool: min(usable, fixed.get(pool, usable)) for pool in alone}
    bounds = (size * limits.stride for pool, size in sizes.items() if size < alone[pool])
    return sizes, min([limits.max_seq_len, *bounds])


def make_server(
    engine: Engine, source: str, options: ServeOptions, placement: Placement
) -> uvicorn.Server:
    limits = engine.limits
    running = options.max_running or max(_LEAST_RUNNING, limits.batch_size("decode", 2**31))
    limits.batch_size("prefill", 1)  # a bundle without one is refused now
    exported = Bundle(source).manifest.options if is_bundle(source) else ExportOptions()
    sizes, context = _plan_cache(limits, options.pages or exported.device_block_count, running)
    if context < limits.max_seq_len:
        notice(f"the cache limits the context to {context:,} tokens; --pages raises that")
    if limits.mixes_tokens:
        notice("a scale per tensor would let requests affect each other, so none are batched")
    elif limits.batch_size("decode", 2) == 1:
        notice("this bundle decodes one request at a time; build it with --bs-decode 1,4,8")

    planner = Planner(engine, context, model_defaults=options.model_defaults)
    how, cache = options.speculate, PagedCache(engine, sizes, sizes)
    speculation = None if how is None else Speculation(how, engine, placement)
    scheduler = Scheduler(engine, cache, running, speculation, is_serving=True)
    api = Api(planner, Worker(scheduler), names_of(source, options), options)
    config = uvicorn.Config(
        api.app,
        lifespan="on",
        log_config=None,
        access_log=False,
        server_header=False,
        timeout_keep_alive=_SECONDS_OF_KEEP_ALIVE,
    )
    return uvicorn.Server(config)


@contextmanager
def _on_signals(react: Callable[[], object]) -> Iterator[None]:
    """For SIGTERM and Ctrl-C. uvicorn has its own handlers, and calls ours once it has stopped."""
    is_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGTERM, signal.SIGINT) if is_main else ()
    earlier = {number: signal.signal(number, lambda *_: react()) for number in numbers}
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
