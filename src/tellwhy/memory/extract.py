"""Extract a memory's summary, entities, hash and search terms from its text."""

import hashlib
import re
import unicodedata
import zlib
from functools import lru_cache

import snowballstemmer

from tellwhy.text.display import clip
from tellwhy.text.tokenize import FILLER, is_chinese, sentences, words
from tellwhy.threads import Lock

_ENTITY = re.compile(
    r"(?a:[\w.+-]{1,64}@[\w-]{1,63}(?:\.[\w-]{1,63})+|#?\b[A-Za-z]{1,12}[-_]?\d[\w-]{0,40}"
    r"|\b[A-Z][a-z]{1,30}(?: [A-Z][a-z]{1,30}){0,3}\b)|(?<=[《「“])[^《》「」“”]{1,20}(?=[》」”])"
)
_CHINESE_FILLER = frozenset("的了是在有和与及或吗呢吧啊么什哪谁怎样为这那我你他她它们个请")
_SPEAKER = re.compile(r"([^\W\d_]{1,24})(?: [^\W\d_]{1,24})?(?:: |：)")

_stemmer, _stemmer_lock = snowballstemmer.stemmer("english"), Lock()


def summary(text: str) -> str:
    start, end = next(iter(sentences(text)), (0, len(text)))
    return clip(text[start:end], 120)


def entities(text: str) -> list[str]:
    """Find addresses, identifiers, capitalised names and quoted titles."""
    found = (name for name in _ENTITY.findall(text) if name.lower() not in FILLER)
    return list(dict.fromkeys(found))[:20]


def content_hash(text: str) -> str:
    """Hash a text, ignoring case, width, spacing and a final full stop."""
    return hashlib.sha256(_normalize(text).rstrip(".。!").encode()).hexdigest()[:32]


def terms(text: str) -> list[str]:
    split = [word for word in words(text) if word not in FILLER]
    found = [_stem(word) for word in split if not is_chinese(word)]
    found += (w for w in split if len(w) == 2 and is_chinese(w) and not {*w} <= _CHINESE_FILLER)
    characters = () if text.isascii() else filter(is_chinese, text)
    return found + [character for character in characters if character not in _CHINESE_FILLER]


def packed_terms(text: str) -> bytes:
    """Return its terms as they are stored. Changing how they are made takes a migration."""
    return b"".join(term_code(term).to_bytes(4, "little") for term in terms(text))


def speaker(text: str) -> int:
    """Return the code of the name in "Ada: …", or 0."""
    name = _SPEAKER.match(text)
    return term_code(next(iter(terms(name[1])), "")) if name else 0


def shared_words(query: str, text: str) -> list[str]:
    known = set(terms(text))
    return [word for word in dict.fromkeys(words(query)) if _stem(word) in known]


def term_code(term: str) -> int:
    return zlib.crc32(term.encode(errors="replace"))


def _normalize(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


@lru_cache(maxsize=65_536)
def _stem(word: str) -> str:
    with _stemmer_lock:
        return str(_stemmer.stemWord(word)) if len(word) < 40 else word
