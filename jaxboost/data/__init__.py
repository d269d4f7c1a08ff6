"""From arrays to a validated, binned `Dataset`."""
