"""Mask one run's events. Secrets are always hidden, and PII where the agent asks for that."""

import hmac
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

from tellwhy.events.event import BaseEvent
from tellwhy.masking.api_keys import keys, may_hold_a_key
from tellwhy.masking.escapes import Found, Span, originals_in, readings
from tellwhy.masking.pii import personal_data
from tellwhy.text import known_secrets
from tellwhy.text.json_text import Json, dumps
from tellwhy.text.placeholders import PLACEHOLDER, Original, digits_of, unmasked

Finder = Callable[[str, str], Iterable[Span]]  # of a text, and the key that it stood under

# A provider's signed blocks, and what a manifest copies from the agent's own code and files.
_VERBATIM = ("opaque", "tools", "fallbacks", "output", "policy", "workflow")
_PEPPER = os.urandom(32)  # a password is short enough to be guessed from a plain digest
_COMMON_WORD = re.compile(r"[a-z]{1,11}|.{1,5}")  # as the password "postgres" is


class Masker:
    """Replaces secrets and PII by placeholders. `originals` gains each value that it hides."""

    def __init__(self, originals: dict[str, str]) -> None:
        self.originals = originals
        self.masks = False
        self.secret = b""
        self._patterns: dict[str, re.Pattern[str]] = {}
        self._known_keys = known_secrets.known()
        self._names: dict[str, str] = {}  # by stored original
        self._forms: dict[str, tuple[str, ...]] = {}  # the names of each value, by its text
        self._watched = _Literals()
        self._indexed = 0  # of the originals, which others add to as well

    def enable(self, patterns: Mapping[str, str], secret: bytes) -> None:
        """Mask PII from now on. The `secret` keeps a placeholder from being found by guessing."""
        self.masks, self.secret = True, secret
        self._patterns = {kind: re.compile(pattern) for kind, pattern in patterns.items()}

    def copy(self) -> "Masker":
        """Return one that knows the same values, without indexing each again."""
        self._index_originals()
        other = Masker(dict(self.originals))
        other.masks, other.secret, other._patterns = self.masks, self.secret, self._patterns
        other._names, other._forms = dict(self._names), dict(self._forms)
        other._watched, other._indexed = self._watched.copy(), self._indexed
        return other

    def mask(self, value: Any) -> Any:
        """Return a JSON value with placeholders for its secrets, and for PII if that is on."""
        return self._in_two_passes(lambda: self._mask_value(value, self._spans))

    def mask_content(self, event: BaseEvent) -> Json:
        """Return an event's body, masked as its kind declares."""
        return self._mask_body(event, event.body)

    def without_keys(self, event: BaseEvent, written: str) -> Json:
        """Return an event's body with no secret. `written`, its JSON, mostly rules one out."""
        hidden = body = event.body
        if may_hold_a_key(written, self._known_keys):
            self._index_originals()
            hidden = self._mask_value(body, self._keys)
        if self.originals and not self.masks:  # a key may stand elsewhere with nothing to mark it
            hidden = self._mask_body(event, hidden)
        return body if hidden is body or hidden == body else hidden

    def watch_for(self, originals: Mapping[str, str]) -> None:
        """Hide these values wherever they appear. That gives no way to turn their names back."""
        for name, stored in originals.items():
            self._watch(name, Original.read(stored))

    def originals_of(self, value: Any) -> dict[str, str]:
        """Return the originals of what is masked in `value`, or would be."""
        names = PLACEHOLDER.findall(dumps(self.mask(value))) if self.originals else []
        return {name: self.originals[name] for name in names if name in self.originals}

    def passwords_in(self, masked: Any) -> dict[str, str]:
        """Return the originals of those secrets in `masked` that only their place gave away."""
        names = (name for name in PLACEHOLDER.findall(dumps(masked)) if name.startswith("KEY_"))
        found = {name: self.originals[name] for name in names if name in self.originals}
        return {name: one for name, one in found.items() if self._is_password(Original.read(one))}

    def other_names(self, name: str) -> list[str]:
        """Return the placeholders of the same value in other forms, such as that of a number."""
        if name not in self.originals:
            return []
        self._index_originals()
        return [one for one in self._forms[Original.read(self.originals[name]).text] if one != name]

    def _in_two_passes(self, hide: Callable[[], Any]) -> Any:
        """Hide again if a value was found that may also stand, unmarked, earlier in the same."""
        self._index_originals()
        hidden = hide()
        return hide() if self._index_originals() else hidden

    def _index_originals(self) -> bool:
        """Index the new originals, and tell whether any of them has to be watched for."""
        new = [*islice(reversed(self.originals.items()), len(self.originals) - self._indexed)]
        self._indexed, watched = len(self.originals), False
        for name, stored in reversed(new):
            original, kind = Original.read(stored), name.partition("_")[0]
            self._names.setdefault(stored, name)
            self._forms[original.text] = (*self._forms.get(original.text, ()), name)
            if kind != "KEY" or not _COMMON_WORD.fullmatch(original.text):
                watched |= self._watch(name, original)
        return watched

    def _watch(self, name: str, original: Original) -> bool:
        """Look out for a value if it was found only by its field or by the words around it."""
        kind, watched = name.partition("_")[0], False
        for text in dict.fromkeys((original.text, original.written)):
            alone = keys(text, self._known_keys) if kind == "KEY" else personal_data(text)
            if kind in self._patterns or (0, len(text), kind) not in alone:
                self._watched.add(text, kind)
                watched = True
        return watched

    def _mask_body(self, event: BaseEvent, body: Json) -> Json:
        """Mask each key as the kind declares, and wholly one that it does not declare."""
        declared = {one.key: one.masked for one in event.fields.values() if one.part == "body"}
        masked: Json = self._in_two_passes(
            lambda: {
                key: self._mask_declared(one, declared.get(key, True)) for key, one in body.items()
            }
        )
        return masked

    def _mask_declared(self, value: Any, masked: bool | tuple[str, ...]) -> Any:
        if isinstance(masked, bool):
            return self._mask_value(value, self._spans) if masked else value
        if isinstance(value, list):
            return [self._mask_declared(item, masked) for item in value]
        if not isinstance(value, dict):
            return value
        return {
            key: self._mask_declared(one, _declared_for(key, masked)) for key, one in value.items()
        }

    def _mask_value(self, value: Any, find: Finder, field: str = "") -> Any:
        if isinstance(value, str):
            return self._mask_text(value, [*find(value, field)])
        if isinstance(value, dict):
            return {
                self._mask_value(str(key), find): self._mask_value(item, find, str(key))
                for key, item in value.items()
            }
        if isinstance(value, list | tuple):
            return [self._mask_value(item, find, field) for item in value]
        digits = digits_of(value).lstrip("-")
        # A short number is hidden only if it has been before, as a staff number in a text.
        if len(digits) >= 7 or (len(digits) >= 4 and digits in self._forms):
            found = next(iter(find(digits, field)), None)
            return self._placeholder(Original(str(value), value), found[2]) if found else value
        return value

    def _keys(self, text: str, field: str) -> Iterable[Span]:
        return keys(text, self._known_keys, field)

    def _spans(self, text: str, field: str) -> Iterator[Span]:
        yield from self._keys(text, field)
        for kind, pattern in self._patterns.items():
            yield from ((*found.span(), kind) for found in pattern.finditer(text) if found[0])
        known = [*self._watched_in(text)]
        yield from (span for span in known if span[2] == "KEY" or span[2] in self._patterns)
        if self.masks:
            yield from personal_data(text, field)
        yield from known

    def _watched_in(self, text: str) -> Iterator[Span]:
        if not self._watched.known:
            return
        for reading in readings(text):
            for start, end, kind in self._watched.found_in(reading.text):
                if kind in self._patterns or _is_whole(reading.text, start, end):
                    yield reading.place(start), reading.place(end), kind

    def _mask_text(self, text: str, spans: list[Span]) -> str:
        if not spans:
            return text
        taken, chosen = bytearray(len(text)), list[Span]()
        for start, end, kind in [(*m.span(), "") for m in PLACEHOLDER.finditer(text)] + spans:
            if not any(taken[start:end]):
                taken[start:end] = b"\1" * (end - start)
                if kind:
                    chosen.append((start, end, kind))
        found = [*originals_in(text, sorted(chosen))]
        hidden = self._replace(text, found)
        if all(original.written == original.value for *_, original in found):
            return hidden
        if unmasked(hidden, self.originals) == unmasked(text, self.originals):
            return hidden
        # It is no link or JSON, so what looked like an escape is part of the value.
        literal = [(a, b, kind, Original(text[a:b], text[a:b])) for a, b, kind, _ in found]
        return self._replace(text, literal)

    def _replace(self, text: str, found: list[Found]) -> str:
        pieces, at = list[str](), 0
        for start, end, kind, original in found:
            pieces += text[at:start], self._placeholder(original, kind)
            at = end
        return "".join([*pieces, text[at:]])

    def _is_password(self, original: Original) -> bool:
        return not any(keys(original.text, self._known_keys))

    def _placeholder(self, original: Original, kind: str) -> str:
        stored = original.stored
        digest = stored.encode(errors="surrogatepass")
        while stored not in self._names:
            secret = _PEPPER if kind == "KEY" and self._is_password(original) else self.secret
            digest = hmac.digest(secret, digest, "sha256")
            name = f"{kind}_{digest[:4].hex()}"
            # Among 100,000 values two are likely to meet, and one would come back as the other.
            if self.originals.setdefault(name, stored) == stored:
                self._names[stored] = name
        return f"[{self._names[stored]}]"


class _Literals:
    """Texts to look for. A search takes no longer when there are many of them."""

    def __init__(self) -> None:
        self.known: dict[str, tuple[int, str]] = {}  # each one's rank and kind
        self._lengths: dict[str, frozenset[int]] = {}  # by first letter

    def add(self, wanted: str, kind: str) -> None:
        self.known.setdefault(wanted, (len(self.known), kind))
        self._lengths[wanted[:1]] = self._lengths.get(wanted[:1], frozenset()) | {len(wanted)}

    def copy(self) -> "_Literals":
        other = _Literals()
        other.known, other._lengths = dict(self.known), dict(self._lengths)
        return other

    def found_in(self, text: str) -> Iterator[Span]:
        """Yield where the texts occur. Those that were added first come first."""
        found = []
        for letter in self._lengths.keys() & text:
            for at in (match.start() for match in re.finditer(re.escape(letter), text)):
                for part in (text[at : at + length] for length in self._lengths[letter]):
                    if part in self.known:
                        found.append((*self.known[part], at, at + len(part)))
        return ((start, end, kind) for _, kind, start, end in sorted(found))


def _declared_for(key: str, masked: tuple[str, ...]) -> bool | tuple[str, ...]:
    """Return how to mask a key's value: not at all, wholly, or only where these keys are in it."""
    if key in _VERBATIM:
        return False
    return True if key in masked else masked


def _is_whole(text: str, start: int, end: int) -> bool:
    """Tell whether a span is no part of a longer number or word."""
    first, last = (r"\d" if sign.isdigit() else "[A-Za-z]" for sign in (text[start], text[end - 1]))
    return not (re.match(first, text[start - 1 : start]) or re.match(last, text[end : end + 1]))
