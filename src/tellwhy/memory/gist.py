"""What is read from a memory's text as it is stored: summary, entities, subject and hash."""

import hashlib
import re
import unicodedata

from tellwhy.core.wording import clip
from tellwhy.core.words import FILLER, sentences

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


def summary(text: str) -> str:
    start, end = next(iter(sentences(text)), (0, len(text)))
    return clip(text[start:end], 120)


def entities(text: str) -> list[str]:
    """Addresses, identifiers, capitalised names and quoted titles."""
    found = (name for name in _ENTITY.findall(text) if name.lower() not in FILLER)
    return list(dict.fromkeys(found))[:20]


def subject(text: str) -> str | None:
    """What a text is about, if it states one fact such as "My address is …" and nothing else."""
    if len(text) > 300 or len(sentences(text)) != 1 or text.rstrip()[-1] in "?？":
        return None
    plain = _LEAD.sub("", _normal(text).replace("’", "'"))
    if home := _HOME.match(plain):
        return f"home of {home[1] or home[2]}"
    fact = _FACT.match(plain)
    return re.sub(r"\b(?:new|current) |的|新", "", fact[0]) if fact else None


def content_hash(text: str) -> str:
    """The same for texts that differ only in case, width, spacing or a final full stop."""
    return hashlib.sha256(_normal(text).rstrip(".。!").encode()).hexdigest()[:32]


def _normal(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())
