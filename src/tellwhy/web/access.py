"""Who is asking, and whether they may: tokens, a trusted proxy, and checks of host and origin."""

import ipaddress
import logging
import os
import re
import secrets
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from urllib.parse import urlsplit

from starlette.exceptions import HTTPException
from starlette.requests import Request

from tellwhy.errors import UsageError
from tellwhy.events.approvers import Signer
from tellwhy.text.files import read_text
from tellwhy.text.language import _
from tellwhy.text.recorded import english
from tellwhy.text.yaml_nodes import read_yaml
from tellwhy.web.visitor import Visitor

_SHORTEST_TOKEN = 16
_LONGEST_NAME = 200


class Access:
    """Authenticate requests. The read-only token sees nothing that a person, model or tool wrote.

    Args:
        hosts: The names that the server goes by.
        people: A file of named tokens. It is read for each request, so a change holds at once.
        user_header: Names the user, in a request that comes straight from one of the `proxies`.
        proxies: Addresses or networks.
    """

    def __init__(
        self,
        hosts: Iterable[str],
        people: Path | None = None,
        user_header: str | None = None,
        proxies: Sequence[str] = (),
    ) -> None:
        self.full, self.read_only = _token("TELLWHY_TOKEN"), _token("TELLWHY_READ_TOKEN")
        if self.full == self.read_only:
            raise UsageError(
                english(
                    "error", "TELLWHY_READ_TOKEN is the same as TELLWHY_TOKEN. Give it another."
                )
            )
        if (user_header is None) != (not proxies):
            raise UsageError(
                "--user-header and --trusted-proxy go together, since any client can send a header."
            )
        if user_header is not None and not re.fullmatch(r"[\w-]+", user_header, re.ASCII):
            raise UsageError("--user-header is a header's name, such as X-Forwarded-User.")
        self._hosts = {"localhost", *(name.lower().partition(":")[0] for name in hosts)}
        self._people, self._user_header = people, user_header
        self._proxies = [*map(_network, proxies)]
        self._named_tokens()

    def visitor(self, request: Request, cookie: str) -> Visitor:
        """Identify whoever sent a request, or refuse it. `cookie` names the one with a token."""
        host, origin = request.headers.get("host", "").lower(), request.headers.get("origin")
        if not self._is_ours(host):
            raise HTTPException(403, _("This server does not go by that name. See --allow-host."))
        if origin is not None and origin.lower().partition("://")[2] != host:
            raise HTTPException(403, _("Another site's page may not use this server."))
        scheme, *rest = request.headers.get("authorization", "").split(" ", 1)
        shown = "".join(rest).strip() if scheme.lower() == "bearer" else None
        shown = request.query_params.get("token") if shown is None else shown
        holder = self.holder_of(request.cookies.get(cookie, "") if shown is None else shown)
        is_reader = holder is not None and not holder.may_act
        if not (visitor := holder if is_reader else self._proxy_user(request) or holder):
            advice = _(
                "Open the address that `tellwhy serve` printed, or send its token as a Bearer."
            )
            raise HTTPException(401, advice, {"WWW-Authenticate": "Bearer"})
        if request.method not in ("GET", "HEAD"):
            if is_reader:
                raise HTTPException(403, _("This token is read-only."))
            # A browser adds a cookie or a proxy's login to any site's request, but no token.
            if origin is None and not (holder and shown):
                advice = _("A change needs an Origin header, or the token as a Bearer.")
                raise HTTPException(403, advice)
        return visitor

    def holder_of(self, token: str) -> Visitor | None:
        holders = {self.full: Visitor(may_act=True), self.read_only: Visitor(may_act=False)}
        try:
            named = self._named_tokens()
        except UsageError as error:  # no named token holds until the file is mended
            logging.getLogger("tellwhy").warning("%s", error)
            named = {}
        holders |= {one: Visitor(True, Signer(name, "token")) for one, name in named.items()}
        given = token.encode(errors="replace")
        same = (who for one, who in holders.items() if secrets.compare_digest(given, one.encode()))
        return next(same, None)

    def _named_tokens(self) -> dict[str, str]:
        if not self._people:
            return {}
        text = read_text(self._people, "file of tokens", most_megabytes=1)
        return _names_by_token(self._people, text, (self.full, self.read_only))

    def _proxy_user(self, request: Request) -> Visitor | None:
        """Return the user whom a trusted proxy names. The address is the connection's own."""
        if not (self._user_header and request.client):
            return None
        peer = ipaddress.ip_address(request.client.host)
        peer = getattr(peer, "ipv4_mapped", None) or peer
        values = request.headers.getlist(self._user_header)
        if not (any(values) and any(peer in network for network in self._proxies)):
            return None
        name = ""
        with suppress(UnicodeError):
            name = values[0].encode("latin-1").decode().strip()
        if len(values) > 1 or not _is_name(name):  # a proxy that adds its own to the client's
            advice = _("The proxy has to replace {header} with one name, in UTF-8.")
            raise HTTPException(400, advice.format(header=self._user_header))
        return Visitor(True, Signer(name, "proxy"))

    def _is_ours(self, host: str) -> bool:
        """Accept our own names and any IP address: DNS rebinding needs the attacker's name."""
        with suppress(ValueError):
            name = urlsplit(f"//{host}").hostname or ""
            return name in self._hosts or bool(ipaddress.ip_address(name))
        return False


@lru_cache(1)
def _names_by_token(path: Path, text: str, shared: tuple[str, ...]) -> dict[str, str]:
    names: dict[str, str] = {}
    if not re.search(r"(?m)^\s*[^#\s]", text):  # the last token was withdrawn
        return names
    for name, entry in read_yaml(path, text, "file of tokens").pairs().items():
        token = entry.text()
        if not _is_name(name):
            raise entry.error(f"a name is one line of at most {_LONGEST_NAME} characters.")
        if not re.fullmatch(f"[!-~]{{{_SHORTEST_TOKEN},}}", token):
            raise entry.error(
                f"a token is {_SHORTEST_TOKEN} or more ASCII letters, digits and signs. "
                "Make one with: openssl rand -hex 16"
            )
        if token in names or token in shared:
            raise entry.error(f"{name} has somebody else's token. Give each their own.")
        names[token] = name
    return names


def _is_name(name: str) -> bool:
    return 0 < len(name) <= _LONGEST_NAME and "".join(name.split()).isprintable()


def _network(given: str) -> ipaddress.IPv4Network | ipaddress.IPv6Network:
    try:
        network = ipaddress.ip_network(given.strip(), strict=False)
    except ValueError:
        raise UsageError(
            f"--trusted-proxy is an address or a network, such as 10.0.0.0/24, not {given!r}."
        ) from None
    if not network.prefixlen:
        raise UsageError(f"--trusted-proxy {given} would trust every client. Name the proxy.")
    return network


def _token(variable: str) -> str:
    token = os.environ.get(variable, "").strip() or secrets.token_urlsafe(24)
    if not (token.isascii() and token.isprintable()):
        raise UsageError(
            english(
                "error",
                "{variable} may hold only ASCII letters, digits and signs.",
                variable=variable,
            )
        )
    return token
