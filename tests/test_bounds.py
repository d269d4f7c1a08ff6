"""No kernel reads or writes outside an array."""

from tests.support import run_python


def test_odd_tables_and_forged_files_with_bounds_checks():
    _, err = run_python("from tests import odd_inputs; odd_inputs.main()", NUMBA_BOUNDSCHECK="1")
    assert "IndexError" not in err  # which a kernel inside XLA can only print


def test_the_checks_cover_vector_instructions():
    code = """
        import numba, numpy as np, pytest
        from jaxboost.native import simd

        total = numba.njit(lambda values, at: simd.last(simd.load(values, at, 8)))
        assert total(np.arange(9), 1) == 8
        pytest.raises(IndexError, total, np.arange(9), 2)
    """
    run_python(code, NUMBA_BOUNDSCHECK="1")
