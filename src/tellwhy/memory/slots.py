"""Read a fact that has one value at a time, such as an address. Only then is replacing it safe."""

import re
from typing import NamedTuple

from tellwhy.provenance.normalize import normalize
from tellwhy.text.tokenize import sentences

USER = "user"

# "My dog is small" does not undo "My dog is brown", so only these count.
_NUMBERED = {
    "address": "address|地址|住址",
    "email": "e-?mail(?: address)?|邮箱",
    "phone": "(?:tele)?phone(?: number)?|mobile(?: number)?|(?<=new )number|(?<=my )number"
    "|电话(?:号码)?|手机号码?|(?<=新)号码?",
    "account": "account(?: number)?|账号",
    "iban": "iban",
    "card": "卡号",
    "deadline": "deadline|截止日期",
    "budget": "budget|预算",
    "limit": "limit|上限|额度",
    "price": "price|价格",
    "birthday": "birthday|生日",
}
_NAMED = {
    "name": "name|名字|姓名",
    "city": "city|城市",
    "time zone": "time ?zone|时区",
    "language": "language",
    "manager": "manager|经理",
    "employer": "employer",
    "currency": "currency",
    "invoice title": "抬头",
    "favourite": r"favou?rite \w+",
}
_SLOTS = _NUMBERED | _NAMED
_ANY = "|".join(_SLOTS.values())
_LEAD = (
    r"(?:(?:(?:please )?(?:remember|note)(?: that)?|actually|and|also|请?记住|其实|对了)[ ,:]*)*"
)
_ENGLISH = re.compile(
    rf"{_LEAD}(?P<owner>my|our|the user's|the|\w+(?: \w+)?'s) (?P<sort>(?:[\w-]+ ){{0,3}}?)"
    rf"(?P<slot>{_ANY})(?P<of> (?:of|for) (?:\S+ ){{0,3}}?\S+)?"
    r" (?:is(?: now)?|has changed to|changed to) (?!not\b)(?P<value>.+)"
)
_CHINESE = re.compile(
    rf"{_LEAD}(?P<owner>我们?的|用户的|[^\s,:的]{{2,6}}的|我|)(?P<sort>[^\s,:]{{0,8}}?)(?P<slot>{_ANY})"
    r"(?P<of>)(?:(?:现在|已经?)?(?:是|为|改[成为到]了?|换成了?):?|:? ?(?=\d{7}))(?P<value>.+)"
)
_HOME = re.compile(
    rf"{_LEAD}(?:(?P<owner>the user|\w+)(?:'ve)? (?:now |just |have |has )*"
    r"(?:lives? in|moved to|relocated to) (?!(?:an?|the|my|our|another) )"
    r"|(?P<own>我们?|用户)(?:现在|已经?|刚)?(?:住在|搬到了?|搬去了?))(?P<value>[^,]+)"
)
_NO_VALUE = re.compile(r"不|吗|什么|错|很|太|这|那|对的|多少|哪")
_PURPOSE = re.compile(r" (?:for|on|per|with) (?:the |a |my )?([a-z]+)")


class Slot(NamedTuple):
    owner: str
    attribute: str
    value: str | None  # None for a remark, such as that the address is hard to find

    @property
    def about(self) -> str | None:
        """The name under which a newer value supersedes it, in whichever language."""
        whose = {USER: "my", "": "the"}.get(self.owner, f"{self.owner}'s")
        return self.value and f"{whose} {self.attribute}"


def slot_of(text: str) -> Slot | None:
    """Read a text that states one such fact and no more."""
    text = text.strip()
    if len(text) > 300 or len(sentences(text)) != 1 or text[-1] in "?？":
        return None
    folded = normalize(text.rstrip(".。!！"))
    if home := _HOME.match(folded):
        place = text[home.start("value") : home.end("value")].rstrip("了啦")
        return Slot(_owner(home["owner"] or home["own"]), "home", place)
    if not (found := (_ENGLISH.match(folded) or (not folded.isascii() and _CHINESE.match(folded)))):
        return None
    slot = next(name for name, words in _SLOTS.items() if _names(words, folded, found))
    value = text[found.start("value") : found.end("value")]
    sort = re.sub(r"\b(?:new|current) |的|新|现在", "", found["sort"]).strip()
    purpose = _PURPOSE.search(found["value"]) if slot in _NUMBERED else None
    name = found["slot"] if slot == "favourite" else slot
    parts = (sort, name, (found["of"] or "").strip(), purpose and f"for {purpose[1]}")
    attribute = " ".join(filter(None, parts))
    return Slot(_owner(found["owner"]), attribute, value if _is_a_value(slot, value) else None)


def _names(words: str, folded: str, found: re.Match[str]) -> bool:
    return bool(re.compile(words).fullmatch(folded, *found.span("slot")))


def _owner(word: str) -> str:
    word = word.removesuffix("'s").removesuffix("的")
    if word in ("my", "our", "i", "we", "the user", "我", "我们", "用户", ""):
        return USER
    return "" if word == "the" else word


def _is_a_value(slot: str, value: str) -> bool:
    if _NO_VALUE.search(value):
        return False
    if slot == "email":
        return "@" in value or "[" in value  # a placeholder, if it was masked
    is_name = not value.isascii() or not value.islower()
    if slot in _NAMED:
        is_one_word = slot == "name" and re.fullmatch(
            r"(?!wrong)[a-z]+(?<!ed)(?<!ing)(?<!lt)", value
        )
        return is_name or slot == "favourite" or bool(is_one_word)
    return bool(re.search(r"[\d\[]", value)) or (is_name and slot in ("address", "deadline"))
