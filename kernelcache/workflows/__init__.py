"""What the commands do: run, prewarm, rebuild, push, pull, and describe an entry."""
