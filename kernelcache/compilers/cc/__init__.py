"""The system's C compiler."""
