"""The names of the placement strategies. Importing this does not import numpy."""

from typing import Literal

Strategy = Literal["balanced", "pack", "spread"]
STRATEGIES: tuple[Strategy, ...] = ("balanced", "pack", "spread")
