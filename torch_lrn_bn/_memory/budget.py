"""The option "memory_budget"."""

import re
from numbers import Integral
from typing import NamedTuple

_UNITS = {"mb": 10**6, "mib": 2**20, "gb": 10**9, "gib": 2**30}
_SIZE = re.compile(r"(\d+\.?\d*|\.\d+)\s*(mi?b|gi?b)", re.ASCII)


class Budget(NamedTuple):
    """With neither, it is "least"."""

    size: int | None = None
    share: float | None = None  # of the uncompiled model's peak


def parse_budget(given: object) -> Budget:
    if isinstance(given, str):
        if (text := " ".join(given.lower().split())) == "least":
            return Budget()
        if (match := _SIZE.fullmatch(text)) and (size := int(float(match[1]) * _UNITS[match[2]])):
            return Budget(size=size)
    elif isinstance(given, float) and 0 < given <= 1:
        return Budget(share=float(given))
    elif isinstance(given, Integral) and not isinstance(given, bool) and int(given) > 0:
        return Budget(size=int(given))
    raise ValueError(
        'options["memory_budget"] must be a size such as "6 GiB" (in MB, MiB, GB or GiB), an int '
        "of bytes, a float above 0 and up to 1 such as 0.4 (a share of the uncompiled model's "
        f'peak), or "least", but got {given!r}'
    )
