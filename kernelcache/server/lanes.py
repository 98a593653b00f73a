"""Queues for a fleet's bulk work, so that no job's lookup waits behind it."""

import asyncio
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import anyio

T = TypeVar("T")


class Turnstile:
    """Lets a few tasks go on in each round of the event loop. A lookup takes several rounds, so each must be short."""

    def __init__(self, in_a_round: int) -> None:
        self._places = asyncio.Semaphore(in_a_round)

    async def pass_through(self) -> None:
        """Waits for this task's round."""
        async with self._places:
            await asyncio.sleep(0)


class Lane:
    """Runs calls on a few threads of its own, in the order of their coming. It is for the event loop's thread."""

    def __init__(self, threads: int) -> None:
        self._turns = asyncio.Semaphore(threads)
        # Keeps these threads out of the count of the pool that serves lookups.
        self._own_threads = anyio.CapacityLimiter(threads)
        self._waiting: dict[Hashable, asyncio.Task[Any]] = {}

    async def run(self, call: Callable[[], T]) -> T:
        """Makes a call in its turn."""
        async with self._turns:
            return await anyio.to_thread.run_sync(call, limiter=self._own_threads)

    async def run_shared(self, name: Hashable, call: Callable[[], T]) -> T:
        """Makes one call for all who wait under the same name, as the nodes of a job do.

        Nobody joins one that has begun, so each sees all that was written before it asked.
        """

        async def in_turn() -> T:
            async with self._turns:
                del self._waiting[name]
                return await anyio.to_thread.run_sync(call, limiter=self._own_threads)

        if name not in self._waiting:
            self._waiting[name] = asyncio.create_task(in_turn())
        result: T = await asyncio.shield(self._waiting[name])
        return result
