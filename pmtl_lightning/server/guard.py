"""What every request passes first: the limits on size and load, and the counters."""

import asyncio
import json
import time
from collections.abc import Collection

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pmtl_lightning.server.batching import Batcher, OverloadError

MOST_BODY_BYTES = 32 << 20
MOST_BYTES_HELD = 512 << 20
MOST_OPEN = 2048
SECONDS_TO_SEND = 60


def problem(status: int, detail: str, headers: dict[str, str] | None = None) -> Response:
    """In ASCII, since the detail may quote half a character."""
    headers = {"Retry-After": "1"} if status == 503 else headers
    return Response(json.dumps({"detail": detail[:2000]}), status, headers, "application/json")


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter("pmtl_requests", "Requests answered.", ["route", "status"], registry=registry)
        self.seconds = Histogram("pmtl_request_seconds", "Time to answer.", ["route"], registry=registry)
        self.batches = Histogram(
            "pmtl_batch_rows", "Rows in a batch.", buckets=[2**n for n in range(11)], registry=registry
        )
        self.confidence = Histogram(
            "pmtl_confidence",
            "Confidence of each prediction. A drift downwards means that the products have changed.",
            buckets=[0.1, 0.3, 0.5, 0.7, 0.9, 0.97, 0.99],
            registry=registry,
        )
        self.waiting = Gauge("pmtl_rows_waiting", "Rows in the queue.", registry=registry)


class Guard:
    """With `hosts`, a request for any other is refused: a web page could point its own name at a loopback port."""

    def __init__(
        self, app: ASGIApp, batcher: Batcher, metrics: Metrics, routes: Collection[str], hosts: Collection[str]
    ) -> None:
        self.app, self.batcher, self.metrics, self.routes, self.hosts = app, batcher, metrics, routes, hosts
        self.open = self.held = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        started, status, body = time.monotonic(), 500, bytearray()

        async def noting(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        async def replay() -> Message:
            return {"type": "http.request", "body": bytes(body)}

        self.open += 1
        try:
            await self._admit(Request(scope, receive), body)
            await self.app(scope, replay, noting)
        except HTTPException as refusal:
            await problem(refusal.status_code, refusal.detail)(scope, receive, noting)
        except OverloadError as refusal:
            await problem(503, str(refusal))(scope, receive, noting)
        except ClientDisconnect:
            status = 499
        finally:
            self.open, self.held = self.open - 1, self.held - len(body)
            route = scope["path"] if scope["path"] in self.routes else "other"
            self.metrics.requests.labels(route, status).inc()
            self.metrics.seconds.labels(route).observe(time.monotonic() - started)

    async def _admit(self, request: Request, body: bytearray) -> None:
        self._check_host(request.headers)
        if request.method != "POST":
            return
        too_large = HTTPException(413, f"The request is over the limit of {MOST_BODY_BYTES >> 20} MiB.")
        if int(request.headers.get("content-length", 0)) > MOST_BODY_BYTES:
            raise too_large
        self.batcher.require_room()
        if self.open > MOST_OPEN:
            raise OverloadError(f"The open requests are at their limit of {MOST_OPEN:,}. Try again shortly.")
        try:
            async with asyncio.timeout(SECONDS_TO_SEND):
                async for part in request.stream():
                    body += part
                    self.held += len(part)
                    if len(body) > MOST_BODY_BYTES:
                        raise too_large
                    if self.held > MOST_BYTES_HELD:
                        raise OverloadError(f"The open requests are at their limit of {MOST_BYTES_HELD >> 20} MiB.")
        except TimeoutError:
            raise HTTPException(408, f"The request took over the limit of {SECONDS_TO_SEND} s to arrive.") from None

    def _check_host(self, headers: Headers) -> None:
        host = headers.get("host", "").lower()
        name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
        if self.hosts and name and name not in self.hosts:
            raise HTTPException(400, f"This server is on loopback, and answers to localhost, not to '{name}'.")
