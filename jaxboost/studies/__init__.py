"""Many fits at once: sweeps and ablations.

A `Study` crosses the points of a grid with splits of the rows and with seeds. Each combination is
a `Trial`; in the manual and in the tables, a point is a "setting" and a trial a "member".
`running.py` fits the trials, and `sweep.py` and `ablate.py` summarise their outcomes.

pandas, matplotlib, SciPy and SQLite are imported only when used, so that training starts quickly.
"""
