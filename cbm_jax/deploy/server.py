"""`cbm serve`: an exported file behind a JSON endpoint and a page. Uploads stay in memory."""

import asyncio
import io
import socket
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Any

import uvicorn
from fastapi import FastAPI, HTTPException, Query, Request
from fastapi.responses import HTMLResponse, JSONResponse
from fastapi_offline import FastAPIOffline
from PIL import Image
from starlette.requests import ClientDisconnect

from cbm_jax import __version__, progress
from cbm_jax.data.origin import Json
from cbm_jax.deploy.predictor import Answer, Outputs, Predictor
from cbm_jax.errors import CbmError
from cbm_jax.io import pictures
from cbm_jax.report.page.templates import filled

_FORMATS = ("JPEG", "MPO", "PNG", "WEBP", "AVIF", "HEIF", "TIFF", "BMP", "GIF", "PPM")
_MOST_CONNECTIONS = 64  # each may hold an upload while it waits
_NAME = "The upload"
_PHOTO = {"image/*": {"schema": {"type": "string", "format": "binary"}}}
_REFUSALS: dict[int | str, Json] = {
    413: {"description": "The file has too many bytes or pixels."},
    415: {"description": "The body is not a picture that can be read."},
}


def serve(path: Path, host: str, port: int, megabytes: int, megapixels: int) -> None:
    """Answer until the process is interrupted."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise CbmError(
            f"Cannot listen on {host}, port {port}: {error.strerror}. Try another --port or --host."
        ) from error
    with listener:
        app = create_app(Predictor(path), megabytes, megapixels)
        name = f"[{host}]" if ":" in host else host
        progress.say(f"Serving at http://{name}:{listener.getsockname()[1]}/ until Ctrl+C")
        config = uvicorn.Config(app, log_level="warning", limit_concurrency=_MOST_CONNECTIONS)
        uvicorn.Server(config).run([listener])


def create_app(predictor: Predictor, megabytes: int, megapixels: int) -> FastAPI:
    app = FastAPIOffline(title=predictor.name, version=__version__, redoc_url=None)
    about = predictor.about
    content = about["page"] | {"images": []}
    values = {"name": predictor.name, "method": about["method"], "megabytes": megabytes}
    page = filled("served.html", ["served"], content=content, **values)
    # One photo is decoded at a time, which bounds the memory. ONNX Runtime uses every core for it.
    worker = ThreadPoolExecutor(1)

    async def decide(request: Request, reply: Callable[[Outputs, Image.Image], Any]) -> Any:
        body = await _body(request, megabytes)

        def work() -> Any:
            photo = pictures.decode(io.BytesIO(body), _NAME, about["backbone"].get("bits"))
            return reply(predictor.run(photo), photo)

        try:
            await asyncio.to_thread(_check_header, body, megapixels)  # ahead of the queue
            return await asyncio.wrap_future(worker.submit(work))
        except CbmError as error:
            is_bomb = isinstance(error.__cause__, Image.DecompressionBombError)
            raise HTTPException(413 if is_bomb else 415, str(error)) from None

    @app.post(
        "/explain",
        responses=_REFUSALS,
        openapi_extra={"requestBody": {"required": True, "content": _PHOTO}},
    )
    async def explain(
        request: Request,
        top: Annotated[int, Query(ge=0, description="How many reasons to give.")] = 5,
        label: Annotated[str | None, Query(description="Explain this class instead.")] = None,
    ) -> Answer:
        """The decision on one photo, and its reasons. The request's body is the photo's file."""
        try:
            explained = None if label is None else predictor.position(label)
        except CbmError as error:
            raise HTTPException(422, str(error)) from None
        return await decide(request, lambda found, _: predictor.answer(found, top, explained))

    @app.post("/view", include_in_schema=False)
    async def view(request: Request) -> JSONResponse:
        return JSONResponse(await decide(request, predictor.for_page))

    @app.get("/", include_in_schema=False)
    async def home() -> HTMLResponse:
        return HTMLResponse(page)

    return app


async def _body(request: Request, megabytes: int) -> bytes:
    """A body that is too long is refused by its header, or else as soon as it passes the limit."""
    if request.headers.get("content-type", "").startswith("multipart/"):
        raise HTTPException(415, "Send the file itself, as by curl --data-binary, and not a form.")
    size, body = int(request.headers.get("content-length", 0)), bytearray()
    chunks = request.stream()
    try:
        while max(size, len(body)) <= megabytes * 10**6:
            if (chunk := await anext(chunks, None)) is None:
                return bytes(body)
            body += chunk
    except ClientDisconnect:
        raise HTTPException(400, "The upload was cut off.") from None
    raise HTTPException(413, f"The file is larger than {megabytes} MB. Send a smaller one.")


def _check_header(body: bytes, megapixels: int) -> None:
    """Some of Pillow's other formats are decoded by outside programs."""
    with pictures.opened(io.BytesIO(body), _NAME) as stored:
        (width, height), kind = stored.size, stored.format
    if kind not in _FORMATS:
        raise CbmError(f"The server does not read {kind} files. Send a JPEG or a PNG.")
    if width * height > megapixels * 10**6:
        size = f"{width:,} × {height:,} pixels, over {megapixels} million"
        raise HTTPException(413, f"The photo has {size}. Send a smaller one.")
