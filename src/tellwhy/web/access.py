"""Who may ask: a token on every route, and no other site's page on a visitor's behalf."""

import ipaddress
import os
import secrets
from collections.abc import Iterable
from contextlib import suppress
from typing import Literal
from urllib.parse import urlsplit

from starlette.exceptions import HTTPException
from starlette.requests import Request

from tellwhy.core.errors import UsageError

Role = Literal["operator", "reader"]


class Access:
    """A reader sees facts only: nothing that a person, a model or a tool wrote."""

    def __init__(self, names: Iterable[str], port: int) -> None:
        self.tokens: dict[Role, str] = {
            "operator": _token("TELLWHY_TOKEN"),
            "reader": _token("TELLWHY_READ_TOKEN"),
        }
        if self.tokens["operator"] == self.tokens["reader"]:
            raise UsageError("TELLWHY_READ_TOKEN is the same as TELLWHY_TOKEN. Give it another.")
        self.cookie = f"tellwhy-{port}"  # a browser sends a cookie to every port of a host
        self._names = {"localhost", *(name.lower().partition(":")[0] for name in names)}

    def role_of(self, request: Request) -> Role:
        host, origin = request.headers.get("host", "").lower(), request.headers.get("origin")
        if not self._is_ours(host):
            raise HTTPException(403, "This server does not go by that name. See --allow-host.")
        if origin is not None and origin.lower().partition("://")[2] != host:
            raise HTTPException(403, "Another site's page may not use this server.")
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        shown = bearer.strip() if scheme.lower() == "bearer" else request.query_params.get("token")
        given = os.fsencode(request.cookies.get(self.cookie, "") if shown is None else shown)
        for role, token in self.tokens.items():
            if secrets.compare_digest(given, token.encode()):
                _check_change(request, role, by_cookie=shown is None)
                return role
        advice = "Open the address that `tellwhy serve` printed, or send its token as a Bearer."
        raise HTTPException(401, advice, {"WWW-Authenticate": "Bearer"})

    def _is_ours(self, host: str) -> bool:
        """Another site can point its own name here, but not an address."""
        with suppress(ValueError):
            name = urlsplit(f"//{host}").hostname or ""
            return name in self._names or bool(ipaddress.ip_address(name))
        return False


def _check_change(request: Request, role: Role, *, by_cookie: bool) -> None:
    if request.method in ("GET", "HEAD"):
        return
    if role == "reader":
        raise HTTPException(403, "This token is read-only.")
    if by_cookie and "origin" not in request.headers:
        raise HTTPException(403, "A change needs an Origin header, or the token as a Bearer.")


def _token(variable: str) -> str:
    token = os.environ.get(variable, "").strip() or secrets.token_urlsafe(24)
    if not (token.isascii() and token.isprintable()):
        raise UsageError(f"{variable} may hold only ASCII letters, digits and signs.")
    return token
