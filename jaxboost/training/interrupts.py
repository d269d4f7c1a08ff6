"""Ctrl-C: waiting for a moment at which a fit can be saved, and handing over its model.

The model travels on a plain `KeyboardInterrupt`. Python would not exit by the signal for a
subclass, and a shell's loop over scripts would then go on.
"""

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType

from jaxboost.model.model import Model


@contextlib.contextmanager
def deferred() -> Iterator[threading.Event]:
    """A context in which a first Ctrl-C only sets an event. A second one raises as usual."""
    pressed = threading.Event()

    def note(number: int, frame: FrameType | None) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        pressed.set()

    # Only the main thread gets signals, and a program's own handler is left in place.
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield pressed
        return
    signal.signal(signal.SIGINT, note)
    try:
        yield pressed
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def attach(model: Model, interrupt: KeyboardInterrupt) -> None:
    """Let an interrupt carry the model so far."""
    vars(interrupt)["model"] = model
    interrupt.add_note(f"This exception's `model` holds the {model.n_rounds} rounds that are done.")


@contextlib.contextmanager
def with_model_attribute() -> Iterator[None]:
    """A context from which every interrupt has a `model`, though that may be None."""
    try:
        yield
    except KeyboardInterrupt as interrupt:
        vars(interrupt).setdefault("model", None)
        raise
