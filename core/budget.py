"""The limit on a pipeline's work."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass
class Budget:
    """The pipeline chooses the unit: denoising steps, renders or forward passes."""

    limit: float
    used: float = 0
    reserved: float = 0

    def can_spend(self, cost: float) -> bool:
        return self.used + self.reserved + cost <= self.limit

    def spend(self, cost: float) -> None:
        """Record work that is done. It may exceed `limit`, so call `can_spend` before optional work."""
        self.used += cost

    @contextmanager
    def reserve(self, cost: float) -> Iterator[None]:
        """Withhold `cost` for a later stage while the block runs."""
        self.reserved += cost
        try:
            yield
        finally:
            self.reserved -= cost
