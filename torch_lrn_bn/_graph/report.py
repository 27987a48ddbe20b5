"""What a route has made of each layer."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class LayerReport:
    """One normalization layer. `fused` is "relu", "add + relu" or the like; see `reason` too."""

    name: str
    converted: bool
    fused: str | None
    reason: str | None

    def __str__(self) -> str:
        if self.fused:
            return f"fused with {self.fused}" + (f", but {self.reason}" if self.reason else "")
        status = "converted" if self.converted else "left"
        return f"{status}: {self.reason}" if self.reason else status


@dataclass(frozen=True)
class RegionReport:
    """Convolutions, from `first` to `last`, that can run in channels last together."""

    first: str
    last: str
    convolutions: int
    ended_by: tuple[str, ...]  # the calls that need eager mode's layout
    reason: str | None  # why it was not changed

    @property
    def changed(self) -> bool:
        return self.reason is None

    def __str__(self) -> str:
        span = (
            self.first
            if self.convolutions == 1
            else f"{self.convolutions} convolutions from {self.first} to {self.last}"
        )
        ends = f"; ended by {', '.join(self.ended_by)}" if self.ended_by else ""
        return (
            f"channels last: {span}{ends}"
            if self.changed
            else f"layout kept: {span}: {self.reason}"
        )


@dataclass(frozen=True)
class PlanReport:
    """What the backend has planned for a call's memory. Sizes are in bytes."""

    budget: int | None  # None for "least", and for `save_memory`
    peak: int
    saved: int  # that backward would have kept, and now does not
    recomputed: float  # the share of the forward pass's work that runs again

    def __str__(self) -> str:
        budget = "" if self.budget is None else f" within {self.budget / 2**20:.1f} MiB"
        return (
            f"memory plan{budget}: a predicted peak of {self.peak / 2**20:.1f} MiB; "
            f"{self.saved / 2**20:.1f} MiB saved; "
            f"{self.recomputed:.0%} of the forward pass runs again"
        )


@dataclass(frozen=True)
class ConversionReport:
    """A model's normalization layers, in the order of `named_modules()`. Print it for a table."""

    layers: tuple[LayerReport, ...]
    # For the backends, whose `layers` has a row for each graph that a layer is in: one row each.
    _distinct: tuple[LayerReport, ...] | None = field(default=None, repr=False, compare=False)
    _note: str = field(default="", repr=False, compare=False)
    regions: tuple[RegionReport, ...] = field(default=(), repr=False)  # only the backend has any
    plans: tuple[PlanReport, ...] = field(default=(), repr=False)  # likewise

    @property
    def converted(self) -> list[str]:
        """The names of the layers that run on this package's kernels, fused or not."""
        return [layer.name for layer in self.layers if layer.converted]

    @property
    def fused(self) -> list[str]:
        """The names of the layers that run as one call with their activation."""
        return [layer.name for layer in self.layers if layer.fused]

    @property
    def summary(self) -> str:
        """The counts, in one line."""
        each = ConversionReport(self._distinct or self.layers)
        counts = f"{len(each.converted)} converted, {len(each.fused)} of them fused"
        return f"{len(each.layers)} normalization layers: {counts}"

    def __str__(self) -> str:
        layers = self._distinct or self.layers
        names = [layer.name or "(the model)" for layer in layers]
        width = max(map(len, names), default=0)
        rows = [f"{name:{width}}  {layer}" for name, layer in zip(names, layers, strict=True)]
        rows += dict.fromkeys(str(region) for region in self.regions if region.changed)
        rows += map(str, self.plans)
        return "\n".join([*rows, self.summary, *filter(None, [self._note])])
