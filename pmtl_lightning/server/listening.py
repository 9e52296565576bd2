"""The socket, and the loop that serves it."""

import ipaddress
import os
import socket
from typing import TYPE_CHECKING

from pmtl_lightning.config import Serving
from pmtl_lightning.errors import InputError
from pmtl_lightning.progress import say

if TYPE_CHECKING:
    from uvicorn import Server

    from pmtl_lightning.model.model import Model
    from pmtl_lightning.search.index import Index

SECONDS_TO_FINISH = 20
BACKLOG = 2048


def listen(settings: Serving) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        return socket.create_server((settings.host, settings.port), family=family, backlog=BACKLOG)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "there is no such host"
        raise InputError(f"Cannot listen on {settings.host}, port {settings.port}: {cause}.") from None


def server_on(listener: socket.socket, model: Model, index: Index | None, settings: Serving) -> Server:
    import uvicorn

    from pmtl_lightning.server.app import make_app
    from pmtl_lightning.server.service import Service

    address, port = listener.getsockname()[:2]
    private = ipaddress.ip_address(address).is_loopback
    hosts = {"localhost", "127.0.0.1", "::1", address, settings.host.lower()} if private else set()
    app = make_app(Service(model, index, settings.queue), hosts)
    url = f"http://{f'[{address}]' if ':' in address else address}:{port}"
    say(f"Serving on {url}" + ". It has no login, and anyone who can reach it can use it." * (not private))
    # No access log: it would hold what clients sent, and /metrics has the counts.
    return uvicorn.Server(
        uvicorn.Config(
            app, log_level="warning", access_log=False, ws="none", timeout_graceful_shutdown=SECONDS_TO_FINISH
        )
    )
