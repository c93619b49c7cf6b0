"""Print the messages that no Chinese catalogue has, as entries to fill in."""

from pathlib import Path

import polib
from babel.messages.extract import extract_from_dir

from tellwhy.text.language import LOCALES

SOURCE = Path(__file__).parent.parent / "src/tellwhy"
_METHODS = [("**.py", "python"), ("web/templates/**.html", "jinja2")]
_OPTIONS = {
    "web/templates/**.html": {"silent": "false", "trimmed": "true", "newstyle_gettext": "true"}
}


def in_source() -> dict[tuple[str | None, str], polib.POEntry]:
    found = {}
    for file, _, message, _, context in extract_from_dir(SOURCE, _METHODS, _OPTIONS):
        one, other, *_ = (message, "") if isinstance(message, str) else (*message, "")
        plural = {"msgid_plural": other, "msgstr_plural": {0: ""}} if other else {}
        entry = polib.POEntry(msgctxt=context, msgid=one, tcomment=file, **plural)
        found.setdefault((context, one), entry)
    return found


def translated() -> list[polib.POEntry]:
    files = sorted((LOCALES / "zh").glob("*.po"))
    return [entry for file in files for entry in polib.pofile(str(file)).translated_entries()]


def missing() -> list[polib.POEntry]:
    known = {(entry.msgctxt, entry.msgid) for entry in translated()}
    return [entry for key, entry in in_source().items() if key not in known]


if __name__ == "__main__":
    print(*missing(), sep="\n")
