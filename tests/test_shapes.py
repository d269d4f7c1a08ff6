"""The axes that the annotations name are those that the arrays have."""

from tests.support import run_python


def test_every_variant_keeps_to_its_annotations():
    printed, _ = run_python("from tests import checked_shapes; checked_shapes.main()")
    assert printed == "10 variants are right, and a wrong shape is caught\n"
