"""Saving a fit as it goes. A checkpoint is a model file whose memory is the whole state."""

import os
import time
from collections.abc import Callable
from pathlib import Path

import jax

from jaxboost.data import released
from jaxboost.data.dataset import Dataset
from jaxboost.data.processes import from_every_process
from jaxboost.model import storage
from jaxboost.model.contents import Contents
from jaxboost.training.fingerprint import fingerprint, identity_of, of_params
from jaxboost.training.fit import Fit
from jaxboost.training.job import Job
from jaxboost.training.released import (
    as_released,
    migrated_state,
    of_released_params,
    released_identity,
)

# The keys of version 0.1.0 are a bare digest.
_KEY_PREFIX = "checkpoint "
_MIGRATED_PREFIX = "begun by 0.1.0 "


class Checkpoints:
    """The file of one fit. Across processes, the first keeps it."""

    def __init__(self, path: str | os.PathLike[str], seconds: float, is_spread: bool) -> None:
        self.path = Path(path)
        self.seconds = seconds
        self.everywhere = from_every_process if is_spread else lambda make: [make()]
        self.keeps_file = not is_spread or jax.process_index() == 0
        self.saved = self.everywhere(self._read)[0]
        # Such a fit is finished with the bins and the intercept that it began with.
        self.is_released = self.saved is not None and (
            " " not in self.saved.memory_key or self.saved.memory_key.startswith(_MIGRATED_PREFIX)
        )

    def job_for(self, make_job: Callable[[Dataset], Job], data: Dataset) -> Job:
        """Make the job, in the way of the version that began it."""
        if not self.is_released:
            return make_job(data)
        job = make_job(released.dataset(data))
        with jax.enable_x64(job.dtype == "float64"):
            return as_released(job)

    def attach(self, fit: Fit) -> None:
        """Resume the fit, if the file is there, and save that fit from now on."""
        identify = released_identity if self.is_released else identity_of
        digest_params = of_released_params if self.is_released else of_params
        identities = self.everywhere(lambda: identify(fit.prepared).digest())
        digest = fingerprint(identities, digest_params(fit.params, fit.prepared.job.dtype))
        self.fit = fit
        self.key = (_MIGRATED_PREFIX if self.is_released else _KEY_PREFIX) + digest
        if self.saved is None:
            self.save()  # so that a path that cannot be written fails before any work is done
        elif self.saved.memory_key == self.key:
            fit.resume(self.saved)
        elif self.saved.memory_key == digest:
            fit.resume(self.saved._replace(memory=migrated_state(self.saved.memory, fit.prepared)))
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
