"""The checker that `checked_shapes.py` gives to jaxtyping."""

import beartype


def check(function):
    """Check the annotations that name axes. mypy checks the others."""
    # JAX rebuilds a pytree with placeholders for its arrays, so records cannot be checked.
    if function.__name__ == "__init__":
        return function
    annotations = function.__annotations__.items()
    function.__annotations__ = {
        name: kind for name, kind in annotations if "Array, '" in repr(kind)
    }
    return beartype.beartype(function)
