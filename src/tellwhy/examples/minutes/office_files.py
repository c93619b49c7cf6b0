"""Read notes and contacts as Excel and Windows save them."""

import csv
import io
import re
import unicodedata
from pathlib import Path

import chardet

from tellwhy import ToolError

MOST_BYTES = 5_000_000
ENCODINGS = [
    "utf-8",
    "utf-8-sig",
    "utf-16",
    "utf-16-le",
    "utf-16-be",
    "utf-32",
    "gb18030",
    "cp1252",
]
NAME = re.compile(r"(full|display|contact)?name|contact|姓名|名字|联系人")
EMAIL = re.compile(r"e?mail(address)?|(电子)?(邮箱|邮件)(地址)?")


def read(file: Path) -> str:
    if file.stat().st_size > MOST_BYTES:
        raise ToolError(f"{file} is over 5 MB. Is it the right file?")
    data = file.read_bytes()
    found = chardet.detect(data, max_bytes=MOST_BYTES, include_encodings=ENCODINGS)
    try:
        text = data.decode(found["encoding"] or "utf-8")  # it names none for control characters
    except UnicodeDecodeError:
        raise ToolError(f"{file} is not plain text. Save it as UTF-8 text or CSV.") from None
    if "\0" in text:
        raise ToolError(f"{file} is not plain text. Save it as UTF-8 text or CSV.")
    return re.sub(r"\r+\n?", "\n", text.lstrip("\ufeff"))


def contacts_in(file: Path) -> list[tuple[str, str]]:
    """Return each name with its address. Whatever stands above the header row is a title."""
    text = read(file)
    for separator in ",;\t|，":
        try:
            rows = [*csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)]
        except csv.Error:
            continue
        for at, row in enumerate(rows[:20]):
            names, emails = (
                [n for n, cell in enumerate(row) if kind.fullmatch(re.sub("[-_]", "", key(cell)))]
                for kind in (NAME, EMAIL)
            )
            if len(names) == len(emails) == 1:
                padded = (one + [""] * len(row) for one in rows[at + 1 :])
                pairs = ((one[names[0]].strip(), one[emails[0]].strip()) for one in padded)
                return [pair for pair in dict.fromkeys(pairs) if pair[0]]
    raise ToolError(f"{file} needs a header row with one column for name and one for email.")


def key(name: str) -> str:
    """Normalize a name: letter case, width and spaces do not make another one."""
    return "".join(unicodedata.normalize("NFKC", name).casefold().split())
