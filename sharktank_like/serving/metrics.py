"""What `/metrics` shows."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from sharktank_like.runtime.request import Delta, Request
from sharktank_like.runtime.scheduler import Scheduler

_PREFIX = "sharktank_like_"
_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300)


class Metrics:
    def __init__(self, scheduler: Scheduler) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(_PREFIX + name, meaning, labels, registry=registry)

        def seconds(name: str, meaning: str) -> Histogram:
            return Histogram(_PREFIX + name, meaning, buckets=_SECONDS, registry=registry)

        self.responses = counter("responses", "Responses to completions and chats", "status")
        self.preemptions = counter("preemptions", "Sequences that had to give back their pages")
        self._prompt = counter("prompt_tokens", "Tokens of prompts")
        self._cached = counter("cached_tokens", "Tokens of prompts that the prefix cache held")
        self._generated = counter("generated_tokens", "Tokens that were generated")
        self._drafted = counter("drafted_tokens", "Tokens that speculation proposed")
        self._accepted = counter("accepted_tokens", "Drafted tokens that were right")
        self._first = seconds("time_to_first_token_seconds", "From a sequence's arrival")
        self._last = seconds("request_seconds", "From a sequence's arrival to its last token")

        pools = scheduler.cache.pools.values()
        gauges = {
            ("running_requests", "Sequences that hold pages"): lambda: len(scheduler.running),
            ("waiting_requests", "Sequences in the queue"): lambda: len(scheduler.waiting),
            ("pages", "Pages of the cache"): lambda: sum(pool.size for pool in pools),
            ("used_pages", "Pages that sequences hold"): lambda: sum(len(p.users) for p in pools),
            ("cached_pages", "Other pages with a prefix"): lambda: sum(len(p.idle) for p in pools),
        }
        for (name, meaning), read in gauges.items():
            Gauge(_PREFIX + name, meaning, registry=registry).set_function(read)

    def count(self, request: Request, delta: Delta, seconds: float) -> None:
        if delta.error is not None:
            return
        generated = len(request.tokens) - request.prompt_length
        self._generated.inc(min(generated, 1))
        if generated <= 1:
            self._prompt.inc(request.prompt_length)
            self._cached.inc(request.reused)
            self._first.observe(seconds)
        if delta.is_last:
            self._drafted.inc(request.drafted)
            self._accepted.inc(request.accepted)
            self._last.observe(seconds)
