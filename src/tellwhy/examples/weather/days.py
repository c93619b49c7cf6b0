"""Read a day as people say it, in Chinese or English. A week begins on Monday."""

import re
import unicodedata
from contextlib import suppress
from datetime import date, timedelta

from tellwhy import ToolError

OFFSETS = {  # the longer phrases first, since they hold the shorter ones
    "大后天": 3,
    "后天|day after tomorrow": 2,
    "大前天": -3,
    "前天|day before yesterday": -2,
    "明[天日早晚]|tomorrow": 1,
    "昨[天日晚]|yesterday": -1,
    "今[天日早晚]|现在|today|tonight|now|this (?:morning|afternoon|evening)": 0,
}
WEEKDAYS = ["monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"]
NUMBERS = {word: n for n, word in enumerate("一二三四五六七八九十", 1)} | {"两": 2}
NUMBERS |= {word: n for n, word in enumerate(["one", "two", "three", "four", "five"], 1)}
NUMBERS |= {"six": 6, "seven": 7, "eight": 8, "nine": 9, "ten": 10, "日": 7, "天": 7, "末": 6}
ALONE = r"(?<![a-z\d一二三四五六七八九十百零])(?<!ty[ -])"  # 二十 is not 十, nor twenty-one one
SPAN = re.compile("week|month|year|days|day from|[上下]个?[周月]")  # as in "a month from today"


def read_day(phrase: str, today: date) -> tuple[date, date | None]:
    """The day, and another that some would mean by the same words."""
    text = unicodedata.normalize("NFKC", phrase).lower().replace("後", "后").replace("週", "周")
    text = text.replace("weekend", "saturday")
    monday = today - timedelta(today.weekday())
    if found := re.search(r"(?:(\d{4})[-/年])?(\d\d?)[-/月](\d\d?)(?(1)|[日号])", text):
        with suppress(ValueError):
            day = date(int(found[1] or today.year), int(found[2]), int(found[3]))
            return day if found[1] or day >= today else day.replace(year=day.year + 1), None
    elif found := re.search("(下*|上*|[这本])个?(?:周|星期|礼拜)([一二三四五六日天末1-7])", text):
        day = monday + timedelta(NUMBERS.get(found[2]) or int(found[2])) - timedelta(1)
        weeks = found[1].count("下") - found[1].count("上") + (not found[1] and day < today)
        return day + timedelta(weeks=weeks), None
    elif found := re.search(f"({'|'.join(WEEKDAYS)})", text):
        day = monday + timedelta(WEEKDAYS.index(found[1]))
        if "after next" in text:
            return day + timedelta(weeks=2), None
        if "next" in text:
            return day + timedelta(weeks=1), day if day > today and "week" not in text else None
        if "last" in text:
            return day - timedelta(weeks=1) if day >= today or "week" in text else day, None
        return day + timedelta(weeks=1) if day < today else day, None
    found = re.search(ALONE + r"(\d{1,3}|[a-z]+|\w) ?(?:days?(?: from now)?$|天[之以]?后)", text)
    if found and (days := int(found[1]) if found[1].isdecimal() else NUMBERS.get(found[1])):
        return today + timedelta(days), None
    for pattern, days in OFFSETS.items():
        if re.search(f"(?<![a-z])(?:{pattern})(?![a-z])", text) and not SPAN.search(text):
            return today + timedelta(days), None
    raise ToolError(f"“{phrase}” is not a day that I can read. Today is {today:%A}, {today}.")
