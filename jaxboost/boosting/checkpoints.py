"""Saving a fit as it goes. A checkpoint is a model file whose memory is the whole state."""

import os
import time
from pathlib import Path

import jax

from jaxboost.boosting.fingerprint import fingerprint, of_params, of_setup
from jaxboost.boosting.fit import Fit
from jaxboost.data.processes import from_every_process
from jaxboost.model import storage
from jaxboost.model.contents import Contents


class Checkpoints:
    """Making this resumes the fit, if the file is there. Across processes, the first keeps it."""

    def __init__(
        self, fit: Fit, path: str | os.PathLike[str], seconds: float, is_spread: bool
    ) -> None:
        self.fit, self.path, self.seconds = fit, Path(path), seconds
        self.everywhere = from_every_process if is_spread else lambda make: [make()]
        self.keeps_file = not is_spread or jax.process_index() == 0
        self.key = fingerprint(
            self.everywhere(lambda: of_setup(fit.setup)), of_params(fit.params, fit.dtype)
        )
        saved = self.everywhere(self._read)[0]
        if saved is None:
            self.save()  # so that a path that cannot be written fails before any work is done
        else:
            fit.resume(saved)
        self.saved_at = time.monotonic()

    def _read(self) -> Contents | None:
        if not self.keeps_file or not self.path.exists():
            return None
        saved = storage.read(self.path)
        if saved.memory_key != self.key:
            raise ValueError(
                f"{self.path} is no checkpoint of this fit: the loss, data or parameters differ. "
                "Remove it, or choose another path"
            )
        return saved

    def save(self) -> None:
        contents = self.fit.snapshot()._replace(memory_key=self.key)
        self.everywhere(lambda: storage.write(contents, self.path) if self.keeps_file else None)
        self.saved_at = time.monotonic()

    def save_if_due(self) -> None:
        is_late = self.everywhere(lambda: time.monotonic() - self.saved_at >= self.seconds)[0]
        if is_late or self.fit.is_over:
            self.save()
