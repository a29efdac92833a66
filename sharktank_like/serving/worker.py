"""The thread that runs the scheduler, and the event loop's way to talk to it."""

import asyncio
import queue
import threading
import time
from collections.abc import Sequence
from contextlib import suppress

from sharktank_like.runtime.request import Delta, Request
from sharktank_like.runtime.scheduler import Scheduler
from sharktank_like.serving.errors import ApiError
from sharktank_like.serving.metrics import Metrics
from sharktank_like.support.reporting import logger

MOST_SECONDS_PER_STEP = 600.0
"""Past this, the worker counts as dead: a call to a device that hangs cannot be interrupted."""
_SECONDS_BETWEEN_CHECKS = 0.5


class Job:
    """The requests of one HTTP request."""

    def __init__(self, requests: Sequence[Request]) -> None:
        self.requests, self.began = requests, time.monotonic()
        self.deltas = asyncio.Queue[tuple[int, Delta]]()
        """Each with its request's number."""

    def fail(self, error: ApiError) -> None:
        self.deltas.put_nowait((0, Delta(error=error)))


def _deliver(deltas: Sequence[tuple[Job, int, Delta]]) -> None:
    for job, number, delta in deltas:
        job.deltas.put_nowait((number, delta))


class Worker:
    """Its public methods are for the event loop."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler, self.metrics = scheduler, Metrics(scheduler)
        self.failure: str | None = None
        self._orders = queue.SimpleQueue[tuple[Job, bool] | None]()
        """A job and whether it joins or leaves, or None to stop."""
        self._jobs: set[Job] = set()
        self._cause, self._silence = "it has stopped", 0.0

    async def run(self) -> None:
        """Until it is cancelled, or the thread is dead or stuck."""
        loop = asyncio.get_running_loop()
        thread = threading.Thread(target=self._work, args=(loop,), daemon=True)
        thread.start()
        try:
            while thread.is_alive():
                self._silence += _SECONDS_BETWEEN_CHECKS  # not the clock: we may have been paused
                if self._silence > MOST_SECONDS_PER_STEP:
                    self._cause = f"a step has taken over {MOST_SECONDS_PER_STEP:g} seconds"
                    break
                await asyncio.sleep(_SECONDS_BETWEEN_CHECKS)
        except asyncio.CancelledError:
            self._orders.put(None)
            await asyncio.to_thread(thread.join, MOST_SECONDS_PER_STEP)
            raise
        self.failure = f"the model's worker is dead: {self._cause}"
        logger.error("error: %s", self.failure)
        for job in self._jobs:
            job.fail(ApiError(503, self.failure))

    def require_alive(self) -> None:
        if self.failure is not None:
            raise ApiError(503, self.failure)

    def submit(self, requests: Sequence[Request]) -> Job:
        self.require_alive()
        job = Job(requests)
        self._jobs.add(job)
        self._orders.put((job, True))
        return job

    def withdraw(self, job: Job) -> None:
        """Those of its requests that have not finished give back their pages."""
        self._jobs.discard(job)
        self._orders.put((job, False))

    def _work(self, loop: asyncio.AbstractEventLoop) -> None:
        scheduler, places = self._scheduler, dict[Request, tuple[Job, int]]()
        try:
            while self._take_orders(places):
                scheduler.engine.require_alive()
                preemptions = scheduler.preemptions
                for deltas in scheduler.calls():
                    for request, delta in deltas:
                        job, _ = places[request]
                        self.metrics.count(request, delta, time.monotonic() - job.began)
                    # All at once, as each waking of the loop takes the GIL from this thread.
                    loop.call_soon_threadsafe(_deliver, [(*places[r], d) for r, d in deltas])
                self.metrics.preemptions.inc(scheduler.preemptions - preemptions)
        except Exception as error:
            self._cause = f"{type(error).__name__}: {error}"

    def _take_orders(self, places: dict[Request, tuple[Job, int]]) -> bool:
        """False if the thread is to stop."""
        with suppress(queue.Empty):
            while True:
                self._silence = 0
                order = self._orders.get(self._scheduler.is_idle, _SECONDS_BETWEEN_CHECKS)
                if order is None:
                    return False
                job, joins = order
                for number, request in enumerate(job.requests):
                    if joins:
                        places[request] = job, number
                        self._scheduler.add(request)
                    elif places.pop(request, None):
                        self._scheduler.remove(request)
        return True
