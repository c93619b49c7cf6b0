"""Workers on many machines. Temporal says which run to advance, and the journal holds the rest."""

from importlib.util import find_spec

from tellwhy.errors import UsageError


def check_installed() -> None:
    if not find_spec("temporalio"):
        raise UsageError("Workers need temporalio. Install tellwhy with the extra [fleet].")
