"""Put into words who may approve, and how the name on an answer is known."""

from collections.abc import Iterable

from tellwhy.events.approvers import restrictions
from tellwhy.text.json_text import Json
from tellwhy.text.language import N_, _

_KNOWN_BY = {
    "token": N_("known by their own token"),
    "proxy": N_("known by the proxy's login"),
    "shared_token": N_("name typed, with the shared token"),
    "typed": N_("name typed"),
    "client": N_("as the MCP client says"),
    "simulated": N_("simulated"),
}


def known_words(known_by: str | None) -> str:
    """Say how a name is known. It is empty for an older answer, and one that no person gave."""
    return _(_KNOWN_BY[known_by]) if known_by in _KNOWN_BY else ""


def demands(rule: Json) -> list[str]:
    """List what one rule demands of an approver."""
    said = {
        "approvers": _("only {names}").format(names=", ".join(rule.get("approvers", ()))),
        "not_requester": _("not the requester"),
        "verified": _("known by a token or a proxy"),
    }
    return [words for key, words in said.items() if key in rule]


def who_may_approve(matched: Iterable[Json]) -> str:
    """Sum up the demands of the rules that matched a call, if they make any."""
    every = (words for rule in restrictions(matched) for words in demands(rule))
    return " · ".join(dict.fromkeys(every))
