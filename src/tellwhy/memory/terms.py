"""The terms by which a text is found: English stems, and Chinese characters and their pairs."""

import re
import zlib
from functools import lru_cache

import snowballstemmer

from tellwhy.core.threads import Lock
from tellwhy.core.words import FILLER, is_chinese, words

_CHINESE_FILLER = frozenset("的了是在有和与及或吗呢吧啊么什哪谁怎样为这那我你他她它们个请")
_SPEAKER = re.compile(r"([^\W\d_]{1,24})(?: [^\W\d_]{1,24})?(?:: |：)")

_stemmer, _stemming = snowballstemmer.stemmer("english"), Lock()


def terms(text: str) -> list[str]:
    split = [word for word in words(text) if word not in FILLER]
    found = [_stem(word) for word in split if not is_chinese(word)]
    found += (w for w in split if len(w) == 2 and is_chinese(w) and not {*w} <= _CHINESE_FILLER)
    signs = () if text.isascii() else filter(is_chinese, text)
    return found + [sign for sign in signs if sign not in _CHINESE_FILLER]


def packed(text: str) -> bytes:
    """Its terms as they are stored. Changing how they are made takes a migration."""
    return b"".join(code(term).to_bytes(4, "little") for term in terms(text))


def speaker(text: str) -> int:
    """The code of the name in "Ada: …", or 0."""
    name = _SPEAKER.match(text)
    return code(next(iter(terms(name[1])), "")) if name else 0


def shared_words(query: str, text: str) -> list[str]:
    known = set(terms(text))
    return [word for word in dict.fromkeys(words(query)) if _stem(word) in known]


def code(term: str) -> int:
    return zlib.crc32(term.encode(errors="replace"))


@lru_cache(maxsize=65_536)
def _stem(word: str) -> str:
    with _stemming:
        return str(_stemmer.stemWord(word)) if len(word) < 40 else word
