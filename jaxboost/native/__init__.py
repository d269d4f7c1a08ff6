"""Tools for writing kernels in Numba. Nothing here knows of trees or losses."""
