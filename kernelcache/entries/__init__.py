"""What is cached: keys, entries, their stored form, and how they are compared and picked."""
