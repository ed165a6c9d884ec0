"""Whether a copy of a moving target will ever end. No I/O.

A copy that outlasts the publisher's history keeps what it has, and aims at a newer version. It
gains ground if it is cut short with fewer segments to go than ever before.
"""

from __future__ import annotations

import math

#: Changes of target in a row that may leave no fewer segments to go.
MAX_SETBACKS = 8


class MovingTarget:
    def __init__(self) -> None:
        self._fewest, self._setbacks = math.inf, 0

    def is_gaining(self, remaining: int) -> bool:
        """Call this each time that the copy is cut short, with the segments still to go."""
        self._setbacks = 0 if remaining < self._fewest else self._setbacks + 1
        self._fewest = min(self._fewest, remaining)
        return self._setbacks < MAX_SETBACKS
