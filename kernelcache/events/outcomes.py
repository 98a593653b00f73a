"""What can become of a claim."""

from typing import Literal

Outcome = Literal["hit", "miss", "bypass", "retraced"]
HIT, MISS, BYPASS = "hit", "miss", "bypass"
# It could not be proven at one level, and is served from the next, which has outcomes of its own.
RETRACED = "retraced"
# In the order in which lists show them.
OUTCOMES = (MISS, BYPASS, RETRACED, HIT)
