"""One run's masking. Keys are always hidden, and personal data where the agent asks for that."""

import hmac
import re
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from tellwhy.core import secrets
from tellwhy.core.jsontext import Json
from tellwhy.core.placeholders import PLACEHOLDER, each_text
from tellwhy.privacy.patterns import Literals, Span, keys, may_hold_a_key, personal_data

# The fields of an event that hold what came from outside. Ids and names of ours stay as they are.
_CONTENT = {
    *("prompt", "input", "user", "scope", "conversation", "instructions", "text", "query"),
    *("arguments", "judged", "why", "problem", "repairs", "value", "error", "traceback", "raw"),
    *("reason", "would_reason", "understanding", "plan", "summary", "answer", "cause", "note"),
}
_NOT_CONTENT = ("opaque", "tools", "fallbacks", "output", "policy", "workflow", "sources")


class Veil:
    """`originals` gains each value that is hidden, under its placeholder."""

    def __init__(self, originals: dict[str, str]) -> None:
        self.originals = originals
        self.masks = False
        self._secret = b""
        self._own: dict[str, re.Pattern[str]] = {}
        self._known_keys = secrets.known()
        self._names = {original: name for name, original in originals.items()}
        self._seen_before = Literals()
        self._filed = 0  # of the originals, which others add to as well

    def mask(self, own_patterns: Mapping[str, str], secret: bytes) -> None:
        """From now on. The `secret` keeps a placeholder from being found by trying every number."""
        self.masks, self._secret = True, secret
        self._own = {kind: re.compile(pattern) for kind, pattern in own_patterns.items()}

    def hide(self, value: Any) -> Any:
        return each_text(value, self._hide)

    def hide_content(self, body: Any) -> Any:
        if isinstance(body, list):
            return [*map(self.hide_content, body)]
        if not isinstance(body, dict):
            return body
        return {
            key: one if key in _NOT_CONTENT else self._field(key, one) for key, one in body.items()
        }

    def without_keys(self, body: Json, written: str) -> Json:
        """`written` is the body as JSON, in which a key is far quicker to rule out."""
        if not may_hold_a_key(written, self._known_keys):
            return body
        hidden: Json = each_text(body, lambda text: self._put(text, keys(text, self._known_keys)))
        return body if hidden == body else hidden

    def _field(self, key: str, value: Any) -> Any:
        return self.hide(value) if key in _CONTENT else self.hide_content(value)

    def _hide(self, text: str) -> str:
        return self._put(text, self._spans(text))

    def _spans(self, text: str) -> Iterator[Span]:
        yield from keys(text, self._known_keys)
        for kind, pattern in self._own.items():
            yield from ((*found.span(), kind) for found in pattern.finditer(text) if found[0])
        # A user's pattern may need words around a value, which a tool's argument no longer has.
        yield from self._own_originals().found_in(text) if self._own else ()
        yield from personal_data(text) if self.masks else ()

    def _own_originals(self) -> Literals:
        new = [*islice(reversed(self.originals.items()), len(self.originals) - self._filed)]
        self._filed = len(self.originals)
        for name, original in reversed(new):
            if (kind := name.partition("_")[0]) in self._own:
                self._seen_before.add(original, kind)
        return self._seen_before

    def _put(self, text: str, found: Iterator[Span]) -> str:
        if not (spans := [*found]):
            return text
        taken, chosen = bytearray(len(text)), []
        for start, end, kind in [(*m.span(), "") for m in PLACEHOLDER.finditer(text)] + spans:
            if not any(taken[start:end]):
                taken[start:end] = b"\1" * (end - start)
                chosen += [(start, end, kind)] if kind else []
        pieces, at = list[str](), 0
        for start, end, kind in sorted(chosen):
            pieces += text[at:start], f"[{self._name(text[start:end], kind)}]"
            at = end
        return "".join([*pieces, text[at:]])

    def _name(self, original: str, kind: str) -> str:
        digest = original.encode(errors="surrogatepass")
        while original not in self._names:
            digest = hmac.digest(self._secret, digest, "sha256")
            name = f"{kind}_{digest[:4].hex()}"
            # Among 100,000 values two are likely to meet, and one would come back as the other.
            if self.originals.setdefault(name, original) == original:
                self._names[original] = name
        return self._names[original]
