"""Read a request's body, up to a size."""

from urllib.parse import parse_qsl

from starlette.exceptions import HTTPException
from starlette.requests import Request

_MOST_OF_A_FORM = 2**18


async def body_of(request: Request, most: int) -> bytes:
    declared, data = request.headers.get("content-length", "0"), bytearray()
    if len(declared) > 12 or int(declared) > most:
        raise too_large(most)
    async for chunk in request.stream():
        data += chunk
        if len(data) > most:
            raise too_large(most)
    return bytes(data)


async def form_of(request: Request) -> dict[str, str]:
    if "json" in request.headers.get("content-type", ""):
        raise HTTPException(415, "Send form fields, such as answer=approve, and not JSON.")
    return dict(parse_qsl((await body_of(request, _MOST_OF_A_FORM)).decode(errors="replace")))


def too_large(most: int) -> HTTPException:
    return HTTPException(413, f"The body is over {most // 1024:,} KB. Send less at a time.")
