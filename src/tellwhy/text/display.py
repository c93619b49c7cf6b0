"""Small pieces of the sentences that people read."""

from collections.abc import Collection, Iterable, Sequence
from difflib import get_close_matches
from uuid import UUID

from tellwhy.errors import UsageError
from tellwhy.text.json_text import Json, dumps, encodable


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
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def percent(probability: float) -> str:
    """Rounding never makes a doubt look like a certainty."""
    if 0.99 < probability < 1:
        return ">99%"
    return "<1%" if 0 < probability < 0.01 else f"{probability:.0%}"


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """Suggest the closest of `known`, in any letter case, as a sentence to append."""
    lowered = {one.lower(): one for one in known}
    close = get_close_matches(name.lower()[:200], lowered, n=1)
    return f" Did you mean {lowered[close[0]]}?" if close else ""


def suggest(name: str, known: Collection[str]) -> str:
    listed = f"Use one of: {shorten(', '.join(known), 400)}." if known else "There are none."
    return did_you_mean(name, known).strip() or listed


def checked_name(given: object, setting: str) -> str:
    """Such as a scope. Nothing in it is changed, or two names might become one."""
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
    run = _of_run(source)
    if origin == "user":
        return f"what a person wrote after step {step}{run}" if step else f"the request{run}"
    if origin == "instructions":
        return f"the workflow's {source['field']}" if "field" in source else "the instructions"
    if origin == "memory":
        trust = f"{source['trust']} trust" + (f", written by run {source['run']}" if run else "")
        return f"memory {source['memory']} ({trust})" if "memory" in source else "working memory"
    what = f"the {source['field']}" if "field" in source else "the text"
    when = f"in step {step}{run}" if step else "earlier"
    return f"{what} that {source['tool']} returned {when}"


def step_of(place: Json) -> str:
    return f"step {place['step']}{_of_run(place)}"


def _of_run(place: Json) -> str:
    if "turn" in place:
        return f" of turn {place['turn']}"
    return f" of run {place['run']}" if "run" in place else ""


def nowhere(source: Json) -> str:
    """Say that a value has no source, or that a parent handed it on with none."""
    if "run" in source and "near" not in source:
        return f"nowhere in what run {source['run']}, which handed it on, was shown"
    return "nowhere in what the model was shown"


def duration(milliseconds: float) -> str:
    if milliseconds < 1000:
        return f"{milliseconds:.0f} ms" if milliseconds >= 1 else "<1 ms"
    minutes, seconds = divmod(round(milliseconds / 1000), 60)
    return f"{minutes} min {seconds} s" if minutes else f"{milliseconds / 1000:.1f} s"


def dollars(cost: float) -> str:
    return f"${cost:,.2f}" if cost >= 1 else "<$0.0001" if 0 < cost < 0.0001 else f"${cost:.4f}"
