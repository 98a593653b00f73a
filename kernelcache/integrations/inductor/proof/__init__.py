"""What decides a graph's compile, beyond torch's key. A graph is shared only where all of it is known.

Each module lists one kind of input as lines of text, and raises Uncacheable for an input that it cannot describe.
"""
