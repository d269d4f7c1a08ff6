"""Boosting on the host: from the arguments of `train` to a `Model`."""
