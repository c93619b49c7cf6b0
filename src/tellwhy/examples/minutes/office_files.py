"""Read notes and contacts as Excel and Windows save them."""

import csv
import io
import re
import unicodedata
from pathlib import Path

from tellwhy import ToolError

MOST_BYTES = 5_000_000
NAME = re.compile(r"(full|display|contact)?name|contact|姓名|名字|联系人")
EMAIL = re.compile(r"e?mail(address)?|(电子)?(邮箱|邮件)(地址)?")


def read(file: Path) -> str:
    if file.stat().st_size > MOST_BYTES:
        raise ToolError(f"{file} is over 5 MB. Is it the right file?")
    data = file.read_bytes()
    try:
        text = data.decode(encoding_of(data))
    except UnicodeDecodeError:
        raise ToolError(f"{file} is not plain text. Save it as UTF-8 text or CSV.") from None
    if "\0" in text:
        raise ToolError(f"{file} is not plain text. Save it as UTF-8 text or CSV.")
    return re.sub(r"\r+\n?", "\n", text.lstrip("\ufeff"))


def encoding_of(data: bytes) -> str:
    if data[:4] in (b"\xff\xfe\0\0", b"\0\0\xfe\xff"):
        return "utf-32"
    if data[:2] in (b"\xff\xfe", b"\xfe\xff"):
        return "utf-16"
    if b"\0" in data:
        return "utf-16-be" if data[::2].count(0) > data[1::2].count(0) else "utf-16-le"
    if "\ufffd" not in data.replace("\ufffd".encode(), b"").decode(errors="replace"):
        return "utf-8"
    # Chinese takes two high bytes a character, and a Western accent takes one.
    runs = re.findall(rb"[\x80-\xff]+", data)
    return "gb18030" if sum(len(run) > 1 for run in runs) * 2 > len(runs) else "cp1252"


def contacts_in(file: Path) -> list[tuple[str, str]]:
    """Each name with its address. Whatever stands above the header row is a title."""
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
    """Letter case, width and spaces do not make another name."""
    return "".join(unicodedata.normalize("NFKC", name).casefold().split())
