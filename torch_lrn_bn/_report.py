"""What a route has made of each layer."""

from dataclasses import dataclass


@dataclass(frozen=True)
class LayerReport:
    """One normalization layer. `fused` is "relu", "add + relu" or the like; else see `reason`."""

    name: str
    converted: bool
    fused: str | None
    reason: str | None

    def __str__(self) -> str:
        if self.fused:
            return f"fused with {self.fused}"
        status = "converted" if self.converted else "left"
        return f"{status}: {self.reason}" if self.reason else status


@dataclass(frozen=True)
class ConversionReport:
    """A model's normalization layers, in the order of `named_modules()`. Print it for a table."""

    layers: tuple[LayerReport, ...]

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
        counts = f"{len(self.converted)} converted, {len(self.fused)} of them fused"
        return f"{len(self.layers)} normalization layers: {counts}"

    def __str__(self) -> str:
        names = [layer.name or "(the model)" for layer in self.layers]
        width = max(map(len, names), default=0)
        rows = [f"{name:{width}}  {layer}" for name, layer in zip(names, self.layers, strict=True)]
        return "\n".join([*rows, self.summary])
