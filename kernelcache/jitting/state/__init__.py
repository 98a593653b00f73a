"""What a function reads outside itself: it may not change that, and is traced again when another does."""
