"""Detect a secret by the name that it is given, as in API_KEY=… or "password": "…".

A secret's original is not stored, so a template, a reference or code must not be taken for one.
"""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Literal
from urllib.parse import unquote

# A password may be short and plain. What is only perhaps a secret must look random.
_Kind = Literal["password", "key", "perhaps"]

_LAST_WORDS = "base|data|value|prod|live|test|dev|confirmation"
# Each name that `_kind_of` knows holds one of these signs, in a place that its pattern matches in
# lower case: not within a longer word, and not as a plain word of a sentence.
NAME_SIGNS = {
    sign: re.compile(
        rf"{sign}(?!(?<= {sign}) (?!is|{_LAST_WORDS})[a-z])"
        rf"(?:word|wd|phrase|code|orization)?s?\d*+(?:{_LAST_WORDS})?\d*+(?![a-z])"
    )
    for sign in ("key", "token", "secret", "pass", "pwd", "auth", "credential")
} | {sign: re.compile(sign) for sign in ("密码", "密碼", "密钥", "密鑰", "口令", "令牌")}
_NAME_END = (
    r"(?:key(?:s|_base|-data)?|token|secrets?|pass(?:words?|wd|phrase|code)?|pwd|credentials?"
    r"|auth(?:orization)?|密[码碼钥鑰]|口令|令牌)(?:_?\d{1,2}|_?value|_[a-z]{2,12})?"
)
_NAMED = re.compile(
    rf"""({_NAME_END})(?:
        (?P<sign>["'`*]{{0,2}}\]?[ \t]{{0,40}}(?::[ ]str[ ]=|=>|:=|[:=：＝])(?![=:])(?:\*\*[ ])?
                |["']?,?\s{{1,40}}"?value"?:|>(?=[^<>\s]{{1,200}}</))[ \t]{{0,40}}
        |(?P<prose>[ ]is:?[ ]|[是为][:：]?[ ]?)
        |[ \t]{{1,9}})""",
    re.IGNORECASE | re.VERBOSE,
)
_NAME_START = re.compile(r"(?:(?:api|access|secret|refresh|private) )?[\w.-]*\Z", re.I | re.ASCII)
_NAME_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[^\x00-\x7f]+")
_NAME_TAIL = re.compile(rf"(?:(?<!s)s|_(?:{_LAST_WORDS}))$")
_PASSWORD = re.compile(
    r"(?:pass(?:word|wd|phrase|code)|pwd|secret|密[码碼]|口令"
    r"|(?:^|db|database|sql|pg|redis|mq|smtp|mail|ftp|ssh|admin|root|user|proxy|auth)_?pass)$"
)
_KEY = re.compile(
    r"(?:(?:api|secret|access|private|signing|encryption|master|subscription|account|auth|app"
    r"|admin|client|consumer|shared|role|vault|hmac|jwt)_?key"
    r"|(?:access|refresh|(?<![a-z])id|auth|api|bearer|session|bot|private|secret|security)_?token"
    r"|密[钥鑰]|令牌)$"
)
_PERHAPS = re.compile(r"(?:token|credential|(?<![a-z])auth|authorization)$")
_SERVICE_KEY = re.compile(
    r"[A-Z\d]_KEY$|(?i:openai|anthropic|stripe|sendgrid|mailgun|aws)_?[Kk]ey$"
)
_QUALIFIED = re.compile(  # such as API_KEY_OPENAI
    r"(?:API_KEY|PASSWORD|SECRET)_(?!ID|NAME|FILE|PATH|DIR|HASH|DIGEST|SHA|UR[LI]|ARN|VERSION)[A-Z]+$"
)
_NO_SECRET = re.compile(
    r"(?:^|_)(?:page|paging|pagination|next|prev|previous|continuation|continue|cursor|sync|delta"
    r"|resume|scroll|start|starting|idempotency|idempotence|dedup|request|cancel|cancellation|lock"
    r"|confirm|confirmation|payment|card|cache|public|publishable|site|primary|foreign|partition"
    r"|sort|row|object|routing|project|issue|storage|s|csrf|client(?=_token))_?(?:key|token)$"
)

_QUOTED = re.compile(r"""[bru]?(["'`])((?:\\.|(?!\1)[^\\\n]){0,8192}+)(?:\1|$)""", re.MULTILINE)
_BARE = re.compile(
    r"""(?:[^\s"'`\\<&;,\u2e80-\uffef]|[&;,](?![\w.-]{1,40}[=:]|[\s"'&]|amp;)){1,8192}+"""
)
_SCHEME = re.compile(r"(?:bearer|basic|token|bot|api-?key) +", re.IGNORECASE)
_REFERENCE = re.compile(
    r"""\{[\w.\[\]'"() -]*(?:[:!][^{}]{1,9})?\}|\{\{|\$[{(]|^\{\w*[\[(]?$|^<.*>$|^\[.*\]$|^<%
    |^\$(?:[A-Z_][A-Z\d_]*|[A-Za-z_]+|\d|env:\w+)$|^%(?:\(\w+\))?[srdv]$|^%\w+%$|^[:@!*&-]+[a-z_]+$
    |^\d{4}-\d\d-\d\d|\*\*\*|•••|\.\.\.|…|(?i:(?<![a-z\d])x{4,}$)|^[A-Z]+(?:_[A-Z]+\d?)+$|^[\W_]*$|[\u2e80-\u9fff]
    |^(?:[a-z]+://|arn:|env:|vault:|os\.environ|process\.env|(?:~|\.{0,2})(?:/[a-z\d_.-]+)+/?$)""",
    re.VERBOSE,
)
_CODE = re.compile(r"[(\[{:]|(?:[a-z_][a-z\d_]*|(?:[A-Z][a-z]+)+)(?:(?:\.|::)\w+)*+[(\[]")
_QUANTITY = re.compile(r"\d{1,3}(?:%|-\d{1,3}|-[a-z]+)?|[\d.]+\.\d+")
_VARIABLE = re.compile(r"[a-z_]+|[a-z_]*(?:password|pwd?|key|token|secret)\d", re.IGNORECASE)
_ATTRIBUTE = re.compile(r"[A-Za-z_]\w*(?:(?:\.|->|\?\.)[A-Za-z_]\w*)+", re.ASCII)
_WORD = re.compile(
    r"(?:[a-z]{0,18}|[A-Z]{1,18})\d{0,4}|\d{1,8}[a-zA-Z]{0,3}"
    r"|[a-z]*(?:[A-Z][a-z]{2,14})*(?:[A-Z]{2,5})?(?:[A-Z][a-z]{2,14})++\d{0,4}"
)
# A value made of these alone says what belongs there.
_STAND_IN = re.compile(
    r"(?:api|access|auth|client|refresh|bearer|private|secret|key|token|pass(?:word|wd|phrase)?|pwd?"
    r"|my|new|old|db|user|admin(?=.)|test|x|id|value|string|str|bytes|text|none|null|nil|true|false"
    r"|undefined|empty|unset|set|hidden|masked|optional|unchanged|changed|updated|reset|change|me"
    r"|todo|dummy|fake|example|sample|sk|boolean|integer|number|object|unknown|"
    r"enabled|disabled|credentials?|\W|_)++"
)
# Words that show a value to be a remark about a secret, such as "your key here".
_REMARK = re.compile(
    r"(?<![a-z])(?:your|here|placeholder|redacted|replace|insert|require[ds]|invalid|incorrect"
    r"|missing|expired|not)(?![a-z])"
    r"|(?=.* )\b(?:the|an?|is|was|be|must|should|too|to|of|for|or|enter|password|key|token)\b"
)


def named_secrets(text: str, field: str) -> Iterator[tuple[int, int]]:
    """Yield the span of each value that is secret by its name, in the text or as `field`."""
    if kind := _kind_of(field):
        start = _after_scheme(text, 0)
        if _is_secret(text[start:], kind):
            yield start, len(text)
    read_to = 0
    for found in _NAMED.finditer(text):
        if found.start() < read_to:
            continue
        before = text[max(0, found.start() - 60) : found.start()]
        prefix = _NAME_START.search(before)
        name = (prefix[0] if prefix else "") + found[1]
        if not (kind := _kind_of(name)) or not (value := _value_after(found, name, before)):
            continue
        start, end = value
        if _is_literal(found, name, before, start, end) and _is_secret(text[start:end], kind):
            yield start, end
            read_to = end
        elif end - start > 200:  # reading it again for each name inside it would be quadratic
            read_to = end


def is_words(value: str) -> bool:
    """Tell whether the value is a slug or an identifier, and not random."""
    return all(len(part) < 60 and _WORD.fullmatch(part) for part in re.split(r"[\W_]", value))


def stands_for_a_secret(value: str) -> bool:
    """Tell whether the value is a template, a reference or a remark, and no secret itself."""
    if _REFERENCE.search(value) or _REFERENCE.search(unquote(value)):
        return True
    lower = value.lower()
    return bool(_STAND_IN.fullmatch(lower) or (is_words(value) and _REMARK.search(lower[:200])))


@lru_cache(4096)
def _kind_of(name: str) -> _Kind | None:
    words = _NAME_TAIL.sub("", "_".join(_NAME_WORD.findall(name[-80:])).lower())
    if _PASSWORD.search(words) and name not in ("PWD", "OLDPWD"):
        return "password"
    if _KEY.search(words):
        return "key"
    if _PERHAPS.search(words) or _SERVICE_KEY.search(name) or _QUALIFIED.search(name):
        return None if _NO_SECRET.search(words) else "perhaps"
    return None


def _is_secret(value: str, kind: _Kind) -> bool:
    if len(value) > 8192 or "\n" in value.strip() or stands_for_a_secret(value):
        return False
    if kind == "password":
        return len(value) >= 4
    if " " in value:
        return False
    if kind == "key":
        return len(value) >= 8
    return len(value) >= 16 and not is_words(value) and not value.startswith("0x")


def _after_scheme(text: str, at: int) -> int:
    scheme = _SCHEME.match(text, at)
    return scheme.end() if scheme else at


def _value_after(found: re.Match[str], name: str, before: str) -> tuple[int, int] | None:
    """Return the span of the value that a name is given, if it is given one."""
    text, at = found.string, found.end()
    is_given = found["sign"] or found["prose"] or name.startswith("--") or _in_netrc(name, before)
    if quoted := _QUOTED.match(text, at):
        # In input("Password: ") the quote ends a string, and begins none.
        closes = re.match(r"[\s,)\]}]|[.;+]\s|\.\w+\(", quoted[2])
        in_sql = name == "PASSWORD" and quoted[1] == "'"
        if (is_given or in_sql) and not closes:
            return _after_scheme(text, quoted.start(2)), quoted.end(2)
    elif is_given and (bare := _BARE.match(text, _after_scheme(text, at))):
        return bare.start(), bare.start() + len(bare[0].rstrip(".,;:)]}>"))
    return None


def _in_netrc(name: str, before: str) -> bool:
    return name == "password" and bool(re.search(r"\blogin\s+\S+\s+\Z", before))


def _is_literal(found: re.Match[str], name: str, before: str, start: int, end: int) -> bool:
    """Tell whether the value after a name is data, and not code or the rest of a sentence."""
    text, sign = found.string, found["sign"] or ""
    value, after = text[start:end], text[end : end + 1]
    if value.lower() == name.lower():
        return False
    if _QUOTED.match(text, found.end()):
        return True
    if _CODE.match(text, start, end + 1) or _QUANTITY.fullmatch(value):
        return False
    if len(value) >= 16 and not is_words(value):
        return not (_ATTRIBUTE.fullmatch(value) and re.search(r"_|Key|Token|Password", value))
    if name.lower() == "pass" and (value.isdigit() or "test" in value.lower()):
        return False  # a report of tests
    if sign == " =" and re.fullmatch(r"[a-z][a-z\d]*(?:_[a-z][a-z\d]*)+", value):
        return False
    if not _VARIABLE.fullmatch(value) and not _ATTRIBUTE.fullmatch(value):
        return bool(sign) or not re.fullmatch(r"[A-Za-z/-]+", value)
    # A plain word is a secret only where neither a variable nor a sentence could stand.
    if sign == "=":
        in_call = after in (",", ")")
        return not in_call and (value.isalnum() or (name.isupper() and "." not in value))
    if not value.isalnum() or found["prose"]:
        return False
    if sign == ":":
        is_type = re.match(r"[A-Z][a-z]+\D*$", value)
        in_sentence = name.lower() in ("secret", "pass") and re.search(r"\w \Z", before)
        return after in ("", "\n", "\r") and len(value) >= 6 and not (is_type or in_sentence)
    if name.startswith("--"):
        return value.islower() and (after in ("", "\n", "\r") or text.startswith(" -", end))
    return sign == ">" or _in_netrc(name, before)
