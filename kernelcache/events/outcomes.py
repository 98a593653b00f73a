"""What can become of a claim."""

HIT, MISS, BYPASS = "hit", "miss", "bypass"
