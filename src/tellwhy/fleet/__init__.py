"""Advance runs in the background: on one machine by the journal alone, on many with Temporal."""

from importlib.util import find_spec

from tellwhy.errors import UsageError


def check_installed() -> None:
    if not find_spec("temporalio"):
        raise UsageError("Workers need temporalio. Install tellwhy with the extra [fleet].")
