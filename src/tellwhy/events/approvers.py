"""Who may approve a call, by the rules that asked for it."""

import unicodedata
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import NamedTuple

from tellwhy.events.kinds import KnownBy, Objection
from tellwhy.text.json_text import Json
from tellwhy.text.language import N_, _

KEYS = ("approvers", "not_requester", "verified")  # of a rule, and of the record of its match

_VERIFIED = ("token", "proxy")
_NAMES_OF_A_USER = ("id", "name", "email")
_SENTENCES: dict[Objection, str] = {
    "unverified": N_(
        "The rule {rule} has to know who approves, and nothing vouches for a typed name. "
        "Approve in the viewer, with a token of your own or through its proxy."
    ),
    "not_listed": N_("The rule {rule} lets only these approve: {approvers}. {by} is not one."),
    "requester": N_("The rule {rule} does not let {by} approve what they requested."),
    "no_requester": N_(
        "The rule {rule} does not let the requester approve, and the run does not say who that is. "
        "Give runs a user with an id."
    ),
}


class Signer(NamedTuple):
    """Whoever answers, and how their name is known."""

    name: str
    known_by: KnownBy | None = "typed"


class Refusal(NamedTuple):
    code: Objection
    rule: Json
    by: str

    def __str__(self) -> str:
        approvers = ", ".join(self.rule.get("approvers", ()))
        return _(_SENTENCES[self.code]).format(
            rule=self.rule["rule"], by=self.by, approvers=approvers
        )


def restrictions(matched: Iterable[Json]) -> list[Json]:
    """Return what each enforced rule among these demands of an approver, if anything."""
    return [
        {"rule": one["rule"], **demands}
        for one in matched
        if "mode" not in one and (demands := {key: one[key] for key in KEYS if key in one})
    ]


def refusal(matched: Iterable[Json], signer: Signer, user: Json) -> Refusal | None:
    """Say why this person may not approve a call that these rules matched in that user's run."""
    if signer.known_by == "simulated":  # a scenario or a recording stands for whoever may
        return None
    for rule in restrictions(matched):
        if code := _objection(rule, signer, user):
            return Refusal(code, rule, signer.name)
    return None


def _objection(rule: Json, signer: Signer, user: Json) -> Objection | None:
    # Whoever can type a name can also write the journal. A shared token or an MCP client cannot,
    # so their word would be a way round the rule.
    is_trusted = signer.known_by in ("typed", None) and "verified" not in rule
    if not (is_trusted or signer.known_by in _VERIFIED):
        return "unverified"
    if not any(_matches(one, signer.name.strip()) for one in rule.get("approvers", ["*"])):
        return "not_listed"
    if "not_requester" not in rule:
        return None
    names = {_folded(user[key]) for key in _NAMES_OF_A_USER if user.get(key) not in (None, "")}
    if not names:
        return "no_requester"
    return "requester" if _folded(signer.name) in names else None


def _matches(pattern: str, name: str) -> bool:
    return pattern == name or fnmatchcase(name, pattern)


def _folded(name: object) -> str:
    """Another spelling of the requester's name is still the requester."""
    return unicodedata.normalize("NFKC", str(name)).strip().casefold()
