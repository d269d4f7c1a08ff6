"""The algorithm, as pure JAX functions. Start reading at `step.py`."""
