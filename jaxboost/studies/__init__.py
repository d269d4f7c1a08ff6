"""Many fits at once: sweeps and ablations. pandas and matplotlib are imported only when used."""
