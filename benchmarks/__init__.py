"""Timings beside XGBoost and LightGBM. Run `python -m benchmarks --help`."""
