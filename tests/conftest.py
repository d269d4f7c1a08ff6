import os
import shutil
import tempfile

import jax
import pytest
from hypothesis import settings

from experiments import datasets

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
jax.config.update("jax_numpy_rank_promotion", "raise")


def pytest_configure(config):
    # A run's workers share compiled stages with each other, but not with earlier runs.
    if "JAXBOOST_CACHE_DIR" not in os.environ:
        folder = os.environ["JAXBOOST_CACHE_DIR"] = tempfile.mkdtemp(prefix="jaxboost-tests-")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
    config.addinivalue_line("markers", "real_data: reads the folder that JAXBOOST_DATA names")


def pytest_runtest_setup(item):
    if item.get_closest_marker("real_data") and not datasets.available():
        pytest.skip("JAXBOOST_DATA is not set")
