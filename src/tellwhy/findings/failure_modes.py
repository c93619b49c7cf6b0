"""Match an error to one of the failure modes that its tool declares."""

from collections.abc import Sequence

from tellwhy.findings.word_lists import word_lists
from tellwhy.provenance.normalize import normalize
from tellwhy.text.tokenize import keywords

_TROUBLES = word_lists("troubles")
_OF_ANYTHING = {"timeout", "throttled"}  # it hardly matters what is said to have had them


def declared_mode(error: str, modes: Sequence[str]) -> str | None:
    """Return the mode that names the same trouble, and has most of its words in the error."""
    troubles, said = _read(error[:2000])
    shares = {}
    for mode in modes:
        named, words = _read(mode)
        if named and not named & troubles:
            continue
        share = (len(words & said) + bool(named)) / max(len(words) + bool(named), 1)
        if share > 0.5 or named & troubles & _OF_ANYTHING:
            shares[mode] = share
    return max(shares, key=shares.__getitem__, default=None)


def _read(text: str) -> tuple[set[str], set[str]]:
    """Return the kinds of trouble that a text names, and its other words."""
    folded, troubles = normalize(text), set()
    for name, spellings in _TROUBLES.items():
        folded, found = spellings.subn(" ", folded)
        if found:
            troubles.add(name)
    return troubles, keywords(folded) - {"may", "can"}
