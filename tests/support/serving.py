"""`tellwhy serve`, as a process of its own."""

import os
import subprocess
import sys
from contextlib import contextmanager

import httpx2

TOKENS = {"TELLWHY_TOKEN": "operator", "TELLWHY_READ_TOKEN": "reader"}


@contextmanager
def serving(*arguments, **environment):
    """A client that has the operator's token. `address` is what the server printed first."""
    command = [sys.executable, "-m", "tellwhy", "serve", *arguments, "--port", "0"]
    env = os.environ | TOKENS | environment
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as process:
        try:
            address = process.stdout.readline().strip()
            headers, base = {"Authorization": "Bearer operator"}, address.partition("/?")[0]
            with httpx2.Client(base_url=base, headers=headers, timeout=60) as client:
                client.address, client.base, client.process = address, base, process
                yield client
        finally:
            process.kill()
