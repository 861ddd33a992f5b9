"""`python -m tests.bench [NAME...]` runs benchmarks, by default all, and prints their figures."""

import importlib
import sys
import traceback
from pathlib import Path

HEADER = "| Measure | corral | Peer | Ratio | Target | |\n| --- | --- | --- | --- | --- | --- |"


def main(names):
    files = sorted(Path(__file__).parent.glob("[a-z]*.py"))
    failed = []
    for name in names or [file.stem for file in files if "\ndef measure(" in file.read_text()]:
        print(f"\n### {name}\n", flush=True)
        try:
            figures = importlib.import_module(f"tests.bench.{name}").measure()
        except Exception:
            traceback.print_exc()
            failed.append(name)
        else:
            print(HEADER, *(figure.row() for figure in figures), sep="\n", flush=True)
    return f"could not run: {', '.join(failed)}" if failed else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
