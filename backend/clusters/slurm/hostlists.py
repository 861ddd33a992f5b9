"""Slurm's host lists, such as n[01-04],r[1-2]c[1-3]. Their syntax is narrower than a node set's."""

import re
from functools import lru_cache
from itertools import product


@lru_cache(maxsize=4096)
def hosts(text: str) -> tuple[str, ...]:
    """In Slurm's order. Raises ValueError."""
    if text in ("", "n/a", "(null)"):
        return ()
    if not re.fullmatch(r"(?:[\w.,-]|\[[\d,-]+\])++", text, re.ASCII):
        raise ValueError(text)
    names: list[str] = []
    for term in re.findall(r"(?:[^\[,]|\[[^\]]*\])+", text):
        parts = re.split(r"[\[\]]", term)
        choices = [_numbers(part) if index % 2 else [part] for index, part in enumerate(parts)]
        names += map("".join, product(*choices))
    return tuple(names)


def _numbers(ranges: str) -> list[str]:
    spans = (span.partition("-") for span in ranges.split(","))
    return [str(n).zfill(len(low)) for low, _, high in spans for n in range(int(low), int(high or low) + 1)]
