"""Counts what a forward pass saves, and warns if that is next to nothing."""

import warnings
from dataclasses import dataclass

_LEAST_SHARE = 0.02
_NO_NORM = (
    "no norm ran on this package's kernels outside Inductor. Use convert(model) or "
    'torch.compile(model, backend="torch_lrn_bn"), and see their reports'
)


@dataclass
class Tally:
    """What has happened within one block."""

    bytes: int = 0
    kept: int = 0  # bytes too, without the parameters
    has_packed: bool = False
    obstacle: str | None = None  # the likely cause, should nothing be saved


class Share:
    """One output's part in the tallies of the blocks in which an op first saved it."""

    def __init__(self, size: int) -> None:
        self.bytes, self._is_counted = size, True
        self._tallies: list[Tally] | None = None

    @property
    def is_saved(self) -> bool:
        """By some op, for its backward."""
        return self._tallies is not None

    def join(self, tallies: list[Tally]) -> None:
        if self._tallies is None:
            self._tallies = list(tallies)
            self._add(self.bytes * self._is_counted)

    def counts(self, is_counted: bool) -> None:
        self._add(self.bytes * (is_counted - self._is_counted))
        self._is_counted = is_counted

    def _add(self, size: int) -> None:
        for tally in self._tallies or ():
            tally.bytes += size


class Notice:
    """Warns once of each cause, for one `with` in the source, model or compiled function."""

    def __init__(self, filename: str = __file__, line: int = 0) -> None:
        self._place = (filename, line)
        self._given: set[str] = set()
        self._pass = Tally()  # which may span several graphs

    def add(self, tally: Tally) -> None:
        self._pass.bytes += tally.bytes
        self._pass.kept += tally.kept
        self._pass.obstacle = tally.obstacle or self._pass.obstacle
        _deferred[self] = None

    def end_pass(self) -> None:
        _deferred.pop(self, None)
        tally, self._pass = self._pass, Tally()
        cause, total = tally.obstacle or _NO_NORM, tally.bytes + tally.kept
        if cause in self._given or tally.bytes > _LEAST_SHARE * total:
            return
        self._given.add(cause)
        little = f" but {tally.bytes:,} of {total:,} bytes" if tally.bytes else ""
        message = f"save_memory saves nothing here{little}: {cause}"
        warnings.warn_explicit(message, UserWarning, *self._place)


_deferred: dict[Notice, None] = {}


def give_deferred_notices() -> None:
    """Once backward has begun, all graphs of a forward pass have run."""
    for notice in list(_deferred) if _deferred else ():
        notice.end_pass()
