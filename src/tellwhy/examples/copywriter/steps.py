"""What the copywriter knows for sure: its material, and whether a selling point is in a text."""

import re
from pathlib import Path

from pydantic import BaseModel, Field

from tellwhy import tool

MOST_LINES = 8


class Brief(BaseModel):
    product: str
    selling_points: list[str]
    tone: str


class Grade(BaseModel):
    feedback: str
    score: int = Field(ge=0, le=100)


@tool(effect="read")
def gather_material(brief: Brief, request: str) -> dict[str, list[str]]:
    """The lines about a product in the UTF-8 text files of the folder `material`.

    Those of a file with competitor or 竞品 in its name are about competitors. There may be none.
    Only the selling points that are in the request are kept, since a model may make some up.
    """
    points = [point for point in brief.selling_points if share_in(request, point) >= 0.5]
    found: dict[str, list[str]] = {"facts": [], "competitors": []}
    for file in sorted(Path("material").glob("*")):
        if file.suffix.lower() in (".txt", ".md"):
            kind = "competitors" if re.search("(?i)competitor|竞品", file.name) else "facts"
            lines = file.read_text("utf-8-sig").splitlines()
            found[kind] += (line.strip() for line in lines if share_in(line, brief.product) >= 0.5)
    return {"points": points} | {kind: lines[:MOST_LINES] for kind, lines in found.items()}


@tool(effect="read")
def check_points(text: str, points: list[str]) -> dict[str, list[str]]:
    """Which selling points the text has lost. A grader may overlook that, so it is counted."""
    return {"missing": [point for point in points if share_in(text, point) < 0.75]}


def share_in(text: str, phrase: str) -> float:
    """Of the phrase's numbers, word stems and Chinese characters. A changed number loses all."""
    wanted, present = parts(phrase), parts(text)
    if not wanted or any(part.isdecimal() for part in wanted - present):
        return 0
    return len(wanted & present) / len(wanted)


def parts(text: str) -> set[str]:
    found = re.findall(r"\d+|[\u4e00-\u9fff]|[^\W\d\u4e00-\u9fff]+", text.casefold())
    return {part if part.isdecimal() else part.removesuffix("s")[:5] for part in found}
