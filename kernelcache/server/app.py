"""The service's routes, as cache_schema.md specifies them."""

import re
import time
from functools import partial

from anyio import from_thread
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, PlainTextResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kernelcache.entries.key import HALF_ID, ID
from kernelcache.entries.record import MAX_RECORD_BYTES
from kernelcache.entries.run_entries import is_run_data
from kernelcache.entries.versions import FORMAT_VERSION
from kernelcache.events.event import Events
from kernelcache.server.access import Tokens
from kernelcache.server.batches import Batches
from kernelcache.server.crowd import Crowd
from kernelcache.server.lanes import Turnstile
from kernelcache.server.lookups import Lookups
from kernelcache.server.metrics import Metrics
from kernelcache.server.page.views import Page
from kernelcache.server.served import Served
from kernelcache.server.transfers import Transfers, body_of
from kernelcache.server.uses import Uses
from kernelcache.settings.settings import Settings
from kernelcache.storage.local import removals
from kernelcache.storage.local.connection import StoreFault
from kernelcache.storage.local.store import Store
from kernelcache.storage.remote.backends.routes import BATCH, CROWDED, ENTRIES, MARK, MAX_USED_IDS, REMOVED, USED
from kernelcache.support.log import warn_once

_HEALTH = "/healthz"
_USED, _REMOVED, _BATCH = ENTRIES + USED, ENTRIES + REMOVED, ENTRIES + BATCH
# An id, and the end of its line.
_ID_LINE_BYTES = 66
_BULK_REQUESTS_A_ROUND = 48
_ON_EVERY_ANSWER = {
    "content-security-policy": (
        "default-src 'none'; style-src 'unsafe-inline'; img-src data:; form-action 'self'; base-uri 'none'; "
        "frame-ancestors 'none'"
    ),
    "x-content-type-options": "nosniff",
    "cache-control": "no-store",
    MARK: str(FORMAT_VERSION),
}
_HEADERS, _CROWDED = Headers(_ON_EVERY_ANSWER).raw, Headers({CROWDED: "1"}).raw


def make_app(store: Store, settings: Settings, tokens: Tokens, max_upload: int) -> ASGIApp:
    """Makes the service for a store."""
    served = Served(store, settings)
    events = Events(store.folder)
    metrics, lookups, page = Metrics(served), Lookups(events), Page(served)
    transfers = Transfers(served, min(max_upload, settings.max_size, MAX_RECORD_BYTES))
    batches, uses, crowd = Batches(served), Uses(served, events), Crowd()

    def health(_: Request) -> Response:
        served.mending(lambda: store.ids("0" * 64))
        return PlainTextResponse("ok\n")

    def listing(request: Request) -> Response:
        query = request.query_params
        if ID.fullmatch(like := query.get("like", "")):
            return JSONResponse(served.listing_like(like, query.get("name", ""), query.get("target", "")))
        if not re.fullmatch("[0-9a-f]{0,64}", prefix := query.get("prefix", "")):
            raise HTTPException(400, "a prefix is the start of an id")
        rows = served.listing(prefix)
        from_thread.run_sync(partial(lookups.listed, request.client, prefix, is_empty=not rows))
        return JSONResponse(rows)

    async def get(request: Request) -> Response:
        entry_id = _id(request)
        if request.method != "GET" or request.query_params.get("use") == "0":
            return await transfers.download(request, entry_id)
        try:
            response = await transfers.download(request, entry_id)
        except HTTPException as error:
            if error.status_code == 404:
                builds = await run_in_threadpool(served.mending, lambda: store.ids(entry_id[:HALF_ID]))
                lookups.not_found(request.client, entry_id, has_other_builds=bool(set(builds) - {entry_id}))
            raise
        lookups.found(request.client, entry_id)
        return response

    async def put(request: Request) -> Response:
        crowd.note_upload(entry_id := _id(request))
        return await transfers.upload(request, entry_id)

    async def batch(request: Request) -> Response:
        return await batches.answer(await _ids_in(request))

    async def used(request: Request) -> Response:
        await uses.note(await _ids_in(request), as_hits=request.query_params.get("hits") == "1")
        return Response(status_code=204)

    async def removed(request: Request) -> Response:
        try:
            before = float(request.query_params.get("before", "inf"))
        except ValueError:
            raise HTTPException(400, "`before` is a Unix time") from None
        found = await run_in_threadpool(removals.latest_of, store.folder, await _ids_in(request), before)
        return JSONResponse({entry_id: [each.time, each.is_eviction] for entry_id, each in found.items()})

    async def delete(request: Request) -> Response:
        return await transfers.remove(_id(request))

    def store_fault(_: Request, fault: Exception) -> Response:
        warn_once((store.folder, "store"), f"{fault}.")
        return PlainTextResponse("its store cannot do that; the service's log says why", 507)

    routes = [
        Route(ENTRIES + "/{id}", get, methods=["GET"]),
        Route(ENTRIES + "/{id}", put, methods=["PUT"]),
        Route(ENTRIES + "/{id}", delete, methods=["DELETE"]),
        Route(ENTRIES, listing, methods=["GET"]),
        Route(_BATCH, batch, methods=["POST"]),
        Route(_USED, used, methods=["POST"]),
        Route(_REMOVED, removed, methods=["POST"]),
        Route(_HEALTH, health),
        Route("/metrics", lambda _: Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)),
        Route("/", lambda request: HTMLResponse(*page.html(request.query_params.multi_items()))),
    ]
    app = Starlette(routes=routes, exception_handlers=dict.fromkeys((StoreFault, OSError), store_fault))
    return _guarded(app, tokens, metrics, crowd)


def _guarded(app: ASGIApp, tokens: Tokens, metrics: Metrics, crowd: Crowd) -> ASGIApp:
    """Checks the token around all routes, so that none can be added without it, and no body is read first."""
    turnstile = Turnstile(_BULK_REQUESTS_A_ROUND)

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        started = time.perf_counter()

        async def send_marked(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *_HEADERS, *(_CROWDED if crowd.is_there() else ())]
                metrics.observe(scope["method"], message["status"], time.perf_counter() - started)
            await send(message)

        answer = app
        try:
            if scope["path"] != _HEALTH:
                # Saying what a job has used changes no more than its lookups would have.
                names_ids = scope["method"] == "POST" and scope["path"] in (_USED, _REMOVED, _BATCH)
                only_reads = names_ids or scope["method"] in ("GET", "HEAD")
                tokens.check(Headers(scope=scope), only_reads=only_reads)
        except HTTPException as refusal:
            answer = PlainTextResponse(refusal.detail, refusal.status_code, refusal.headers)
        crowd.begin_request()
        try:
            if _is_bulk(scope):
                await turnstile.pass_through()
            await answer(scope, receive, send_marked)
        finally:
            crowd.end_request()

    return guarded


def _is_bulk(scope: Scope) -> bool:
    """Whether a request is neither a job's lookup nor one of a node's first, which cannot yet know of a crowd."""
    is_prefetch = scope["query_string"] == b"use=0" and not is_run_data(scope["path"].rpartition("/")[2])
    return is_prefetch or scope["method"] not in ("GET", "HEAD")


async def _ids_in(request: Request) -> list[str]:
    body = await body_of(request, MAX_USED_IDS * _ID_LINE_BYTES, f"a request names at most {MAX_USED_IDS:,} ids")
    ids = body.read().decode("latin-1").split()
    if not all(map(ID.fullmatch, ids)):
        raise HTTPException(400, "an id is 64 lower-case hex digits")
    return ids


def _id(request: Request) -> str:
    entry_id: str = request.path_params["id"]
    if not ID.fullmatch(entry_id):
        raise HTTPException(400, "an id is 64 lower-case hex digits")
    return entry_id
