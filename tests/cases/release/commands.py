"""Run many command lines in one process. It reads them, and writes what they print, as JSON."""

import io
import json
import sys
from contextlib import redirect_stdout

from tellwhy.cli.app import main


def run(arguments):
    sys.argv, code = ["tellwhy", *arguments], 0
    with redirect_stdout(io.TextIOWrapper(io.BytesIO(), encoding="utf-8")) as out:
        try:
            main()
        except SystemExit as ended:
            code = ended.code or 0
    out.flush()
    text = out.buffer.getvalue().decode()
    return {"code": code, "printed": json.loads(text) if "--json" in arguments else text}


if __name__ == "__main__":
    json.dump({line: run(line.split()) for line in json.load(sys.stdin)}, sys.stdout)
