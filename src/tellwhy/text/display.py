"""Small pieces of the sentences that people read.

`count`, `duration` and the suggestions are also stored and told to models, so they are English.
`explain/wording.py` has them for a reader. The others follow the language that is spoken.
"""

from collections.abc import Collection, Iterable, Sequence
from difflib import get_close_matches
from uuid import UUID

from tellwhy.errors import UsageError
from tellwhy.text.json_text import Json, dumps, encodable
from tellwhy.text.language import NP_, _, pgettext
from tellwhy.text.recorded import english, worded

_RESULTS = {  # by whether its field is known, and its step
    (True, True): NP_("place", "the {field} that {tool} returned in {where:step}"),
    (True, False): NP_("place", "the {field} that {tool} returned earlier"),
    (False, True): NP_("place", "the text that {tool} returned in {where:step}"),
    (False, False): NP_("place", "the text that {tool} returned earlier"),
}


def shorten(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"


def clip(text: str, length: int) -> str:
    """`text` on one line, and no longer than `length`."""
    return shorten(" ".join(text.split(maxsplit=length)), length)


def count(number: int, noun: str) -> str:
    plural = f"{noun[:-1]}ies" if noun.endswith("y") else f"{noun}s"
    return f"{number:,} {noun if number == 1 else plural}"


def listing(items: Sequence[str]) -> str:
    """`a, b and c`."""
    if len(items) < 2:
        return "".join(items)
    first = pgettext("listing", ", ").join(items[:-1])
    return _("{first} and {last}", first=first, last=items[-1])


def percent(probability: float) -> str:
    """Rounding never makes a doubt look like a certainty."""
    if 0.99 < probability < 1:
        return ">99%"
    return "<1%" if 0 < probability < 0.01 else f"{probability:.0%}"


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """Suggest the closest of `known`, in any letter case, as a sentence to append."""
    lowered = {one.lower(): one for one in known}
    close = get_close_matches(name.lower()[:200], lowered, n=1)
    if not close:
        return ""
    return " " + english("advice", "Did you mean {name}?", name=lowered[close[0]])


def suggest(name: str, known: Collection[str]) -> str:
    listed = (
        english("advice", "Use one of: {names}.", names=shorten(", ".join(known), 400))
        if known
        else english("advice", "There are none.")
    )
    return did_you_mean(name, known).strip() or listed


def checked_name(given: object, setting: str) -> str:
    """Validate a name such as a scope. It is not normalised, or two names might become one."""
    name = str(given) if type(given) is int or isinstance(given, UUID) else given
    valid = isinstance(name, str) and 0 < len(name) <= 512 and "\0" not in name
    if not (valid and encodable(str(name)) == name):
        raise UsageError(
            f"{setting} is a text of 1 to 512 characters, not {clip(repr(given), 40)}."
        )
    return str(name)


def describe_error(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}" if str(error) else type(error).__name__


def call_text(tool: str, arguments: Json, longest: int | None = None) -> str:
    """`refund(order_id="A-100", amount=80)`, with no value longer than `longest`."""
    values = {name: dumps(value, spaced=True) for name, value in arguments.items()}
    if longest:
        values = {name: shorten(text, longest) for name, text in values.items()}
    return f"{tool}({', '.join(f'{name}={text}' for name, text in values.items())})"


def place_of(source: Json) -> str:
    """Where a recorded source points."""
    origin, step = source.get("origin", source["kind"]), source.get("step")
    if origin == "user":
        template = (
            NP_("place", "what a person wrote after {where:step}") if step else _request(source)
        )
    elif origin == "instructions" and "field" in source:
        template = NP_("place", "the workflow's {field}")
    elif origin == "instructions":
        template = NP_("place", "the instructions")
    elif origin == "memory" and "memory" not in source:
        template = NP_("place", "working memory")
    elif origin == "memory" and "run" in source:
        template = NP_("place", "memory {memory} ({trust:trust} trust, written by run {run})")
    elif origin == "memory":
        template = NP_("place", "memory {memory} ({trust:trust} trust)")
    else:
        template = _RESULTS["field" in source, bool(step)]
    return worded("place", template, source | {"where": step_of(source) if step else ""})


def _request(place: Json) -> str:
    if "turn" in place:
        return NP_("place", "the request of turn {turn:d}")
    return (
        NP_("place", "the request of run {run}") if "run" in place else NP_("place", "the request")
    )


def step_of(place: Json) -> str:
    if "turn" in place:
        return worded("step", NP_("step", "step {step:d} of turn {turn:d}"), place)
    if "run" in place:
        return worded("step", NP_("step", "step {step:d} of run {run}"), place)
    return worded("step", NP_("step", "step {step:d}"), place)


def nowhere(source: Json) -> str:
    """Say that a value has no source, or that a parent handed it on with none."""
    if "run" in source and "near" not in source:
        return _("nowhere in what run {run}, which handed it on, was shown", run=source["run"])
    return _("nowhere in what the model was shown")


def duration(milliseconds: float) -> str:
    if milliseconds < 1000:
        return (
            english("duration", "{number:.0f} ms", number=milliseconds)
            if milliseconds >= 1
            else english("duration", "<1 ms")
        )
    minutes, seconds = divmod(round(milliseconds / 1000), 60)
    return (
        english("duration", "{minutes:d} min {seconds:d} s", minutes=minutes, seconds=seconds)
        if minutes
        else english("duration", "{seconds:.1f} s", seconds=milliseconds / 1000)
    )


def dollars(cost: float) -> str:
    return f"${cost:,.2f}" if cost >= 1 else "<$0.0001" if 0 < cost < 0.0001 else f"${cost:.4f}"
