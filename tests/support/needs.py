import os
import shutil

import pytest


def skip_outside_ci(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def program(*names):
    """From the PATH, to which `make test` adds what `make servers` has installed."""
    found = next(filter(None, map(shutil.which, names)), None)
    return found or skip_outside_ci(f"{names[0]} is not installed")
