"""What the commands do: run, prewarm, rebuild, push, pull, diff, and describe or explain an entry."""
