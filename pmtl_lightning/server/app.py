"""The routes."""

import base64
import hashlib
import re
from collections.abc import Collection
from importlib import metadata
from typing import Annotated, Any

from fastapi import FastAPI, Form, HTTPException, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException as Refusal

from pmtl_lightning.catalog.products import Product
from pmtl_lightning.config import Ask
from pmtl_lightning.errors import InputError
from pmtl_lightning.files import read_json
from pmtl_lightning.model.folder import EXPORT_FILE
from pmtl_lightning.pages import render
from pmtl_lightning.server import messages
from pmtl_lightning.server.guard import Guard, problem
from pmtl_lightning.server.service import Service

REFUSALS = {
    400: "The body cannot be parsed.",
    408: "The body came too slowly.",
    413: "The body is too large.",
    422: "A field is wrong, or there is nothing to work with.",
    503: "The queue is full.",
}
POST: dict[str, Any] = {
    "response_model_exclude_unset": True,
    "responses": {status: {"model": messages.Problem, "description": why} for status, why in REFUSALS.items()},
}
Multipart = Form(media_type="multipart/form-data")


def make_app(service: Service, hosts: Collection[str] = ()) -> FastAPI:
    # The interactive docs are off, since they would load scripts from another site.
    app = FastAPI(title="pmtl-stage", version=metadata.version("pmtl-stage"), docs_url=None, redoc_url=None)
    _add_prediction(app, service)
    if service.index:
        _add_search(app, service)
    else:
        app.post("/search{rest:path}", include_in_schema=False)(_no_index)
    _add_status(app, service)
    for kind in (RequestValidationError, InputError, Refusal):
        app.add_exception_handler(kind, _refused)
    routes = {getattr(route, "path", "") for route in app.routes}
    app.add_middleware(Guard, service.batcher, service.metrics, routes, hosts)
    return app


async def _no_index() -> None:
    raise HTTPException(404, "This server has no index. Start it with --index INDEX.")


async def _refused(request: Request, error: Exception) -> Response:
    if isinstance(error, Refusal):
        return problem(error.status_code, str(error.detail), dict(error.headers or {}))
    if not isinstance(error, RequestValidationError):
        return problem(422, str(error))
    if isinstance(error.body, bytes):
        return problem(422, "This route takes JSON, with Content-Type: application/json. Files go to its /upload.")
    if (first := error.errors()[0])["type"] == "json_invalid":
        return problem(422, f"The body is not JSON: {first['ctx']['error']}, at character {first['loc'][-1]}.")
    # Not the library's own answer, which would send the whole input back.
    faults = (f"{'.'.join(map(str, own['loc'][1:])) or 'body'}: {own['msg']}" for own in error.errors()[:5])
    return problem(422, "; ".join(faults))


def _add_prediction(app: FastAPI, service: Service) -> None:
    async def one(product: Product, ask: Ask) -> Any:
        (answer,) = await service.predict([product], ask)
        if not answer["category"]:
            raise InputError(f"There is nothing that this model can read: {answer['note']}.")
        return answer

    @app.post("/predict", response_model=messages.Prediction, **POST)
    async def predict(asked: messages.PredictOne) -> Any:
        return await one(service.product(asked, asked.image), asked)

    @app.post("/predict/upload", response_model=messages.Prediction, **POST)
    async def predict_upload(asked: Annotated[messages.PredictUpload, Multipart], request: Request) -> Any:
        if "json" in request.headers.get("content-type", ""):
            raise InputError("This route takes a form. JSON goes to /predict.")
        return await one(service.product(asked, *[await own.read() for own in asked.image]), asked)

    @app.post("/predict/batch", response_model=messages.Predictions, **POST)
    async def predict_batch(asked: messages.PredictBatch) -> Any:
        """An answer for each item, in order. One that cannot be scored has a note and no category."""
        return {"answers": await service.predict([service.product(own, own.image) for own in asked.items], asked)}


def _add_search(app: FastAPI, service: Service) -> None:
    async def one(query: messages.Query, scope: messages.Scope) -> Any:
        (found,) = await service.search([query], scope)
        if "note" in found:
            raise InputError(f"There is nothing to search by: {found['note']}.")
        return found

    @app.post("/search", response_model=messages.Found, **POST)
    async def search(asked: messages.SearchOne) -> Any:
        return await one(asked, asked)

    @app.post("/search/upload", response_model=messages.Found, **POST)
    async def search_upload(asked: Annotated[messages.SearchUpload, Multipart]) -> Any:
        return await one(messages.Query.model_construct(image=await asked.image.read()), asked)

    @app.post("/search/batch", response_model=messages.AllFound, **POST)
    async def search_batch(asked: messages.SearchBatch) -> Any:
        return {"answers": await service.search(asked.queries, asked)}

    @app.get("/thumbnail", include_in_schema=False)
    async def thumbnail(id: str) -> Response:
        assert service.index
        row = service.index.gallery.row_of.get(id)
        if row is None or not (photo := service.index.gallery.thumbnail(row)):
            raise HTTPException(404, "The index has no photo with that id.")
        return Response(photo, media_type="image/jpeg")


def _add_status(app: FastAPI, service: Service) -> None:
    model, index = service.model, service.index
    stamp = model.folder / EXPORT_FILE
    facts = {
        "model": read_json(stamp)["id"] if stamp.exists() else model.folder.resolve().name,
        "reads": sorted(model.scorer.reads),
        "leaves": len(model.taxonomy.leaves),
        "products_indexed": len(index.gallery) if index else None,
    }
    html = render("try.html", **facts, holds=index.holds if index else "")
    script = base64.b64encode(hashlib.sha256(re.findall(r"(?s)<script>(.*)</script>", html)[0].encode()).digest())
    policy = "default-src 'none'; img-src 'self' data: blob:; style-src 'unsafe-inline'; connect-src 'self'"

    @app.get("/", include_in_schema=False)
    async def page() -> Response:
        return HTMLResponse(
            html, headers={"Content-Security-Policy": f"{policy}; script-src 'sha256-{script.decode()}'"}
        )

    @app.get("/health", response_model=messages.Health)
    async def health() -> Any:
        return {"status": "ok", **facts, "rows_waiting": service.batcher.waiting}

    @app.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
    async def metrics() -> Response:
        """For Prometheus."""
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)
