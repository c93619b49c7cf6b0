"""Detect secrets: API keys, tokens, passwords and private keys."""

import re
from base64 import b64decode
from collections.abc import Iterator
from functools import lru_cache

from tellwhy.masking.escapes import Span, readings
from tellwhy.masking.named_secrets import NAME_SIGNS, is_words, named_secrets, stands_for_a_secret

_PREFIXES = (
    *("sk-", "sk_", "gsk_", "rk_live_", "rk_test_", "whsec_", "xai-", "pplx-", "tvly-", "nvapi-"),
    *("ghp_", "gho_", "ghs_", "ghu_", "ghr_", "github_pat_", "glpat-", "hf_", "npm_", "pypi-"),
    *("xoxa-", "xoxb-", "xoxp-", "xoxr-", "xoxs-", "xapp-", "GOCSPX-", "shpat_", "dop_v1_"),
)
# \b is no use here: it fails beside Chinese characters.
_START = r"(?:(?<![A-Za-z\d])|(?<=\\[nrt]))"
_PREFIXED = re.compile(rf"{_START}(?:{'|'.join(_PREFIXES)})([\w-]{{20,}})", re.ASCII)
_SHAPED = re.compile(
    rf"{_START}(?:A[KS]IA[A-Z\d]{{16}}|AIza[\w-]{{35}}|ya29\.[\w-][\w.-]{{20,}}[\w-]"
    r"|SG\.[\w-]{22}\.[\w-]{43}|(?<![_-])eyJ[\w-]{8,}+(?:\.[\w-]*+\.[\w-]++){1,2})"
    r"|(?<=hooks\.slack\.com/services/)T\w+/B\w+/(?![xX]{9})\w{20,}",
    re.ASCII,
)
_BEARER = re.compile(
    rf"{_START}(?:bearer|(?<=[\"'])token)[ \t]+([\w.~+/-]{{11,}}[\w~+/-]=*)",
    re.ASCII | re.IGNORECASE,
)
_BASIC = re.compile(rf"{_START}basic +([A-Z\d+/]{{6,}}={{0,2}})", re.ASCII | re.IGNORECASE)
_PASSWORDS = (
    re.compile(r"""://[^\s:/"]{0,99}:(?!\d+[?#,])([^\s/"]{1,400})@(?=[\w\[{$%<])"""),
    re.compile(r"""curl [^\n]{0,200}?(?<= )(?:-u|--user)[ =]["']?[^\s:]{1,99}:([^\s"'\\]+)"""),
)
_COOKIES = re.compile(r"""cookie["']?: ?["']?([^\n"']+)""", re.IGNORECASE)
_SESSION = re.compile(r"(?:session|sess_?id|session_?id|sid)=([\w.%+/=:-]{16,})", re.I | re.ASCII)

_LABEL = r"[A-Z\d ]{0,20}PRIVATE KEY(?: BLOCK)?-----"
_BASE64 = r"[A-Za-z\d+/=]"
_WHOLE_BLOCK = re.compile(rf"-----BEGIN {_LABEL}((?:[^-]|-(?!----))*+)-----END {_LABEL}")
_BLOCK_START = re.compile(
    rf"-----BEGIN {_LABEL}(?:\s+[A-Z][\w-]{{1,20}}: .{{0,99}}){{0,5}}"
    rf"((?:\s*+{_BASE64}{{16,}}+)++(?:\r?\n{_BASE64}++(?! \w))?)"
)
# The end is optional so that lines which lead to none are read once only.
_BLOCK_END = re.compile(
    rf"(?:{_BASE64}++\r?\n)?(?:{_BASE64}{{40,}}+\s*+)++(?:{_BASE64}++\s*+){{0,2}}"
    rf"(-----END {_LABEL})?"
    rf"|{_BASE64}++"
)

# Every event is searched for these. Each pattern is tried only if its sign is in the text, and
# begins with a literal: `re` finds that ten times as quickly as one of several.
_SIGNS = {
    "A": re.compile(r"A(?:[KS]IA[A-Z\d]{16}|Iza[\w-]{35})"),
    ".": re.compile(r"\.(?:(?<=ya29\.)|(?<=SG\.)|(?<=hooks\.)slack)"),
    "eyJ": re.compile(r"eyJ[\w-]{8}"),
    "PRIVATE KEY": re.compile("PRIVATE KEY"),
    "@": re.compile(r":\\*/\\*/"),
    **{
        end: re.compile(
            rf"{end}(?=[\w-]{{20}})(?:{'|'.join(f'(?<={p})' for p in _PREFIXES if p[-1] == end)})"
        )
        for end in "-_"
    },
}
_LOWER_CASE_SIGNS = NAME_SIGNS | {
    "bearer": re.compile(r"bearer[ \t\\]"),
    "basic ": re.compile(r"basic +[a-z\d+/\\]{6}"),
    "cookie": re.compile(r"cookie[\\\"']*:"),
    "curl ": re.compile(r"curl "),
}
# Escapes that may stand for part of a sign: of ASCII, and of 密 and 令.
_BACKSLASH_IN_SIGN = re.compile(r"\\(?:x|u00[0-7]|u5bc6|u4ee4)")
_PERCENT_IN_SIGN = re.compile(r"%(?:[02-7][\da-f]|e5%af%86|e4%bb%a4)")


def may_hold_a_key(text: str, known: list[str]) -> bool:
    """Rule out quickly that `keys` finds anything in a text, or in any value of a JSON text."""
    if "\\" in text and _BACKSLASH_IN_SIGN.search(text.lower()):
        return True
    if "%" in text and _PERCENT_IN_SIGN.search(text.lower()):
        return True
    return _shows_a_sign(text, known)


def keys(text: str, known: list[str], field: str = "") -> Iterator[Span]:
    """Yield the secrets in a text that stood under the name `field`. Any that overlap are one."""
    if not may_hold_a_key(f"{field}:{text}", known):
        return
    merged: list[Span] = []
    for start, end in sorted(
        (reading.place(start), reading.place(end))
        for reading in readings(text)
        if _shows_a_sign(f"{field}:{reading.text}", known)
        for start, end in _secrets(reading.text, known, field)
    ):
        if merged and start < merged[-1][1]:
            merged[-1] = (merged[-1][0], max(end, merged[-1][1]), "KEY")
        else:
            merged.append((start, end, "KEY"))
    yield from merged


def _shows_a_sign(text: str, known: list[str]) -> bool:
    for form, signs in ((text, _SIGNS), (text.lower(), _LOWER_CASE_SIGNS)):
        for sign in signs:
            if sign in form and signs[sign].search(form):
                return True
    return bool(known) and any(_never_escaped(key) in text for key in known)


@lru_cache(256)
def _never_escaped(key: str) -> str:
    """Return the longest part of a key that every encoding leaves as it is."""
    parts: list[str] = re.split(r"[^\w.-]", key, flags=re.ASCII)
    return max(parts, key=len)


def _secrets(text: str, known: list[str], field: str) -> Iterator[tuple[int, int]]:
    for key in known:
        for form in {key, key.replace(" ", "+")}:
            yield from (found.span() for found in re.finditer(re.escape(form), text))
    yield from (found.span() for found in _SHAPED.finditer(text))
    yield from (found.span() for found in _PREFIXED.finditer(text) if _is_random(found[1]))
    yield from (found.span(1) for found in _BEARER.finditer(text) if _is_random(found[1]))
    yield from (found.span(1) for found in _BASIC.finditer(text) if _is_login(found[1]))
    for pattern in _PASSWORDS:
        yield from (
            one.span(1) for one in pattern.finditer(text) if not stands_for_a_secret(one[1])
        )
    cookies = [found.span(1) for found in _COOKIES.finditer(text)]
    if field.lower().endswith("cookie"):
        cookies = [(0, len(text))]
    for start, end in cookies:
        yield from (found.span(1) for found in _SESSION.finditer(text, start, end))
    if "PRIVATE KEY" in text:
        yield from _private_keys(text)
    yield from named_secrets(text, field)


def _is_random(value: str) -> bool:
    return not is_words(value) and not re.fullmatch(r"(?:[a-z]+\d*[-_]){0,3}[xX]+", value)


def _is_login(encoded: str) -> bool:
    """Tell whether this is user:password in base64."""
    encoded = encoded.rstrip("=")
    return len(encoded) % 4 != 1 and bool(
        re.fullmatch(rb"[!-9;-~]*:[ -~]*", b64decode(f"{encoded}=="))
    )


def _private_keys(text: str) -> Iterator[tuple[int, int]]:
    """Yield each PEM or PGP block that holds key material, even if one of its ends is cut off."""
    for pattern in (_WHOLE_BLOCK, _BLOCK_START):
        for found in pattern.finditer(text):
            if any(map(_is_random, re.findall(rf"{_BASE64}{{16,}}", found[1]))):
                yield found.span()
    yield from (found.span() for found in _BLOCK_END.finditer(text) if found[1])
