"""What `convert` leaves on a layer."""

import math
from collections import OrderedDict

from .sites import Site

# Waiting costs more than it saves on fewer elements than these. docs/performance.md has the method.
_FEWEST_IN_TRAINING = 1 << 17
_FEWEST_IN_INFERENCE = 1 << 21


class Plan:
    """The sites at which a layer waits, and from how many elements on; None is the default.

    Sites hold line numbers, so a pickle gets only the sizes. A loaded plan is *open*: it gets its
    sites when the layer is next called, from the code as it is then.
    """

    def __init__(self, training: int | None, inference: int | None) -> None:
        self.sizes = {"training": training, "inference": inference}
        self.tried: set[object] = set()  # the callers that have left it open
        self.set_sites((), is_open=True)

    def set_sites(self, sites: tuple[Site, ...], is_open: bool = False) -> None:
        self.sites, self.is_open = sites, is_open
        self.is_put_off = False  # until the model's next call
        self.fewest_in_training = self._fewest("training", _FEWEST_IN_TRAINING)
        self.fewest_in_inference = self._fewest("inference", _FEWEST_IN_INFERENCE)

    def _fewest(self, mode: str, default: int) -> float:
        if not (self.sites or self.is_open):
            return math.inf
        return default if (size := self.sizes[mode]) is None else size

    @classmethod
    def of_earlier_format(cls) -> "Plan":
        """Formats 1 and 2 always waited in training."""
        return cls(0, None)

    def __deepcopy__(self, memo: object) -> "Plan":
        plan = Plan(**self.sizes)
        plan.set_sites(self.sites, self.is_open)
        return plan

    def __reduce__(self) -> tuple[object, ...]:
        return OrderedDict, (), None, None, iter(self.sizes.items())  # which weights_only loads
