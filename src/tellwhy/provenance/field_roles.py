"""Tell what a field is for, mostly by its name: an id, an amount, or who gets something."""

import re
from functools import lru_cache
from typing import Any

MAILBOX = re.compile(r"(?<![\w.+-])[\w.+-]{1,64}@[\w-]{1,63}(?:\.[\w-]{1,63}){1,8}", re.ASCII)

_NAMES_AN_ID = re.compile(
    r"(?:^|_)(?:u?u?ids?|guid|sku|iban|account|acct|card|zip(?:code)?|postcode|phone|mobile|ref"
    r"|reference|ticket|order|invoice|serial|isbn|tracking|\w+_(?:no|num|number|code))$|号$"
)
_NAMES_A_POSITION = re.compile(r"(?:^|_)(?:line|page|row|column)_(?:no|num|number)$")
_NAMES_MONEY = re.compile(
    r"amount|amt$|money|price|total|cost|fee|balance|charge|refund|paid|payment$|tax|discount|fare|shipping$"
    r"|credit$|salary|cents|金额|价|费|款|余额"
)
# A name that ends in a plural counts things, as `total_pages` does, unless those are money.
_NAMES_A_COUNT = re.compile(r"count|quantity|[^su]s$")
_MONEY_IN_THE_PLURAL = re.compile(
    r"(?:amount|price|total|cost|fee|balance|charge|refund|payment|taxe|discount|fare|credit|cent"
    r"|dollar|euro|pound|sale|earning|saving|fund|expense|proceed|wage|due|minor_unit)s$"
)
_NAMES_A_DESTINATION = re.compile(
    r"(?:^|_)(?:to|b?cc|dest|destination|target|recipient|receiver|payee|beneficiary|attendee"
    r"|invitee|participant|guest|member|assignee|e?mail|phone|mobile|tel|account|acct|iban|card"
    r"|routing|sort_code|wallet|address|addr|street|zip|zipcode|postcode|postal|url|link|webhook"
    r"|endpoint|host|channel|fax|mailbox|inbox|user|username|login|handle|owner|collaborator"
    r"|drop_?off|vendor|merchant|supplier)(?:e?s|\d)?(?:$|_(?:id|no|num|number|code|name|line|list|ref)\w?$)"
    r"|^(?:to|ship|recipient|payee|beneficiary)_|收[件款货]|[账帐卡][号户]|地址|邮箱|电话|手机|抄送|密送"
)
_NAMES_A_TIME = re.compile(r"date|day|month|year|time|qty|[日年月期]|数量")
_NAMES_A_REGION = re.compile(r"city|town|state|province|country|county|district|region|[省市区]$")
_IS_A_DESTINATION = re.compile(
    r"[A-Z]{2}\d\d(?: ?[A-Z\d]){11,30}|0x[\da-fA-F]{40}"  # an IBAN or a wallet
    r"|\+\d[\d ()-]{8,20}|\d{1,3}(?:\.\d{1,3}){3}(?:/\d\d)?"  # a phone or a host
    r"|[^，。\s]{0,30}[路街道巷] ?\d{1,5} ?号[^，。]{0,30}"
    r"|(?:[\w ]{1,20}, )?\d{1,6}\w? [A-Z][\w .'-]{1,40} (?:St(?:reet)?|R(?:oa)?d|Ave(?:nue)?"
    r"|Lane|Drive|Way|Court|Boulevard|Blvd|Place)\b[\w ,.#-]{0,60}"
)
_CURRENCY = re.compile(
    r"[$€£¥￥] ?\d|[\d十百千万拾佰仟] ?(?:[元块圆]|dollars|euros|pounds)|USD|EUR|GBP"
)
_DISPLAY_NAME = re.compile(r"[^<>@,;，；]{0,60}<>")


@lru_cache(maxsize=4096)
def names_an_id(path: str) -> bool:
    name = last_name(path)
    return bool(_NAMES_AN_ID.search(name)) and not _NAMES_A_POSITION.search(name)


@lru_cache(maxsize=4096)
def names_money(path: str) -> bool:
    name = last_name(path)
    counts = _NAMES_A_COUNT.search(_MONEY_IN_THE_PLURAL.sub("", name).replace("discount", ""))
    if counts or _NAMES_AN_ID.search(name):
        return False
    # In prices.large, the field above says what it is.
    return bool(_NAMES_MONEY.search(name) or re.search(r"(?:price|fee|amount)s\.\w+$", path))


@lru_cache(maxsize=4096)
def names_cents(path: str) -> bool:
    return bool(re.search(r"(?:^|_)(?:cents?|pence|fen|minor(?:_units?)?)$", last_name(path)))


@lru_cache(maxsize=4096)
def names_a_destination(path: str) -> bool:
    """Tell whether a field, or one around it, is for a recipient, an account or an address."""
    return any(_NAMES_A_DESTINATION.search(last_name(one)) for one in path.split("."))


def is_destination(path: str, value: Any) -> bool:
    """Tell whether a value says who gets something: by its name, or by its form."""
    if names_a_destination(path):
        return True
    if not isinstance(value, str) or len(value) > 4000:
        return False
    if "@" not in value:
        return bool(_IS_A_DESTINATION.fullmatch(value))
    return not _DISPLAY_NAME.sub("", MAILBOX.sub("", value)).strip(" ,;，；")


def steers_a_write(path: str, value: Any, passage: str) -> bool:
    """Tell whether a value from this text is a recipient, an account, an address or an amount."""
    if is_destination(path, value):
        return True
    if isinstance(value, str) and not re.fullmatch(r"\D{0,4}\d[\d,.]*\D{0,4}", value):
        return False
    is_priced = _CURRENCY.search(passage) and not (names_an_id(path) or _NAMES_A_COUNT.search(path))
    return names_money(path) or bool(is_priced and not _NAMES_A_TIME.search(last_name(path)))


def is_region(path: str, value: str) -> bool:
    """Tell whether it is an address's city or the like, which the model may add by itself."""
    is_part = "." in path and _NAMES_A_REGION.search(last_name(path))
    return bool(is_part and not any(map(str.isdigit, value)))


def last_name(path: str) -> str:
    name = re.sub(r"\[\d+\]", "", path).rpartition(".")[2]
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[- ]", "_", name).lower()
