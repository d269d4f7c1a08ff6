"""The intercept: the constant margins that minimise a loss.

`search` finds it on the host, by `descent` from many `guesses`. Under `jit`, `tracking` follows it
from there as weights and hyperparameters change.
"""
