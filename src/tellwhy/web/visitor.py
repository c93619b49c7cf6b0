"""Whoever sent the request that is being answered."""

from contextvars import ContextVar
from typing import NamedTuple

from tellwhy.errors import UsageError
from tellwhy.events.approvers import Signer
from tellwhy.text.language import _


class Visitor(NamedTuple):
    may_act: bool
    known_as: Signer | None = None  # the shared tokens name nobody


current: ContextVar[Visitor] = ContextVar("visitor")


def may_act() -> bool:
    return current.get().may_act


def known_as() -> Signer | None:
    visitor = current.get(None)
    return visitor.known_as if visitor else None


def signer_of(form: dict[str, str]) -> Signer:
    """Return who signs a form. A name that is known is never taken from the form."""
    if known := known_as():
        return known
    if not (typed := form.get("by", "").strip()):
        raise UsageError(_("Give your name. It is recorded with what you say."))
    return Signer(typed, "shared_token")
