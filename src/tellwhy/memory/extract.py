"""Extract a memory's summary, entities, subject, hash and search terms from its text."""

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
# Only what has one value at a time. "My dog is small" does not undo "My dog is brown".
_SINGLE = (
    r"address|e-?mail|phone(?: number)?|name|account(?: number)?|iban|city|time ?zone|language"
    r"|manager|employer|deadline|budget|limit|price|currency|birthday|favou?rite \w+"
)
_SINGLE_IN_CHINESE = (
    "地址|住址|邮箱|电话|手机号码?|名字|姓名|账号|卡号|城市|时区|经理"
    "|截止日期|预算|上限|额度|价格|抬头|生日"
)
_FACT = re.compile(
    rf"(?:my|our|the|\w+(?: \w+)?'s) (?:[\w-]+ ){{0,3}}?(?:{_SINGLE})"
    r"(?: (?:of|for) (?:\S+ ){0,3}?\S+)?(?= (?:is|has changed to|changed to) (?!not\b))"
    rf"|[^\s,:]{{0,12}}?(?:{_SINGLE_IN_CHINESE})(?=(?:现在|已经?)?(?:是|为|改[成为到]|换成))"
)
_HOME = re.compile(
    r"(the user|\w+) (?:now |have |has )?(?:lives? in|moved to) "
    r"|(我|用户)(?:现在|已经?)?(?:住在|搬到)"
)
_LEAD = re.compile(r"^(?:(?:please )?(?:remember|note)(?: that)?|actually|请?记住|其实)[ ,:]*")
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


def subject(text: str) -> str | None:
    """Return what a text is about, if it states only one fact, such as "My address is …"."""
    if len(text) > 300 or len(sentences(text)) != 1 or text.rstrip()[-1] in "?？":
        return None
    plain = _LEAD.sub("", _normalize(text).replace("’", "'"))
    if home := _HOME.match(plain):
        return f"home of {home[1] or home[2]}"
    fact = _FACT.match(plain)
    return re.sub(r"\b(?:new|current) |的|新", "", fact[0]) if fact else None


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
