"""One module for each kind of remote."""
