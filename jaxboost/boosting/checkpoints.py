"""Saving a fit as it goes. A checkpoint is a model file whose memory is the whole state."""

import os
import time
from collections.abc import Callable
from pathlib import Path

import jax

from jaxboost.boosting.fingerprint import fingerprint, identity_of, of_params
from jaxboost.boosting.fit import Fit
from jaxboost.boosting.job import Job
from jaxboost.boosting.released import released_identity, with_released_intercept
from jaxboost.data import released
from jaxboost.data.dataset import Dataset
from jaxboost.data.processes import from_every_process
from jaxboost.model import storage
from jaxboost.model.contents import Contents

_KEY_PREFIX = "checkpoint "  # the keys of version 0.1.0 are a bare digest


class Checkpoints:
    """The file of one fit. Across processes, the first keeps it."""

    def __init__(self, path: str | os.PathLike[str], seconds: float, is_spread: bool) -> None:
        self.path, self.seconds = Path(path), seconds
        self.everywhere = from_every_process if is_spread else lambda make: [make()]
        self.keeps_file = not is_spread or jax.process_index() == 0
        self.saved = self.everywhere(self._read)[0]
        # Such a fit is finished with the bins and the intercept that it began with.
        self.is_released = self.saved is not None and " " not in self.saved.memory_key

    def job_for(self, make_job: Callable[[Dataset], Job], data: Dataset) -> Job:
        if not self.is_released:
            return make_job(data)
        job = make_job(released.dataset(data))
        with jax.enable_x64(job.dtype == "float64"):
            return with_released_intercept(job)

    def attach(self, fit: Fit) -> None:
        """Resume the fit, if the file is there, and save that fit from now on."""
        identify, prefix = (
            (released_identity, "") if self.is_released else (identity_of, _KEY_PREFIX)
        )
        setups = self.everywhere(lambda: identify(fit.setup).digest())
        self.fit, self.key = fit, prefix + fingerprint(setups, of_params(fit.params, fit.dtype))
        if self.saved is None:
            self.save()  # so that a path that cannot be written fails before any work is done
        elif self.saved.memory_key == self.key:
            fit.resume(self.saved)
        else:
            raise ValueError(
                f"{self.path} is no checkpoint of this fit: the loss, data or parameters differ. "
                "Remove it, or choose another path"
            )
        if self.keeps_file:
            storage.remove_drafts(self.path)
        self.saved_at = time.monotonic()

    def _read(self) -> Contents | None:
        return storage.read(self.path) if self.keeps_file and self.path.exists() else None

    def save(self) -> None:
        contents = self.fit.snapshot()._replace(memory_key=self.key)
        self.everywhere(lambda: storage.write(contents, self.path) if self.keeps_file else None)
        self.saved_at = time.monotonic()

    def save_if_due(self) -> None:
        is_late = self.everywhere(lambda: time.monotonic() - self.saved_at >= self.seconds)[0]
        if is_late or self.fit.is_over:
            self.save()
