"""The bridge to XLA, and what happens when an upgrade breaks it."""

import re
import shutil
import subprocess
import zlib
from pathlib import Path

import jax
import jax.numpy as jnp
import jaxlib
import numba
import numpy as np
import pytest
from numba.core import event

from jaxboost.native import compiler, dispatch, ffi
from jaxboost.trees import kernels
from jaxboost.trees.kernels import cpu, exact  # noqa: F401 (importing them loads their kernels)
from jaxboost.trees.kernels.portable import Portable
from tests.support import run_python

INCLUDE = Path(jaxlib.__file__).parent / "include"
HEADER = "xla/ffi/api/c_api.h"

# What the header calls each field, and the word at which `ffi` reads or writes it.
FIELDS = {
    "CallFrame, struct_size": ffi._STRUCT_SIZE,
    "CallFrame, extension_start": ffi._FRAME_EXTENSION,
    "CallFrame, api": ffi._FRAME_API,
    "CallFrame, ctx": ffi._FRAME_CONTEXT,
    "CallFrame, args.struct_size": ffi._FRAME_ARGUMENTS + 1 - ffi._LIST_WORDS,
    "CallFrame, args.size": ffi._FRAME_ARGUMENTS - ffi._COUNT_BEFORE_LIST,
    "CallFrame, args.args": ffi._FRAME_ARGUMENTS,
    "CallFrame, rets.struct_size": ffi._FRAME_RESULTS + 1 - ffi._LIST_WORDS,
    "CallFrame, rets.size": ffi._FRAME_RESULTS - ffi._COUNT_BEFORE_LIST,
    "CallFrame, rets.rets": ffi._FRAME_RESULTS,
    "Buffer, dtype": ffi._BUFFER_TYPE,
    "Buffer, data": ffi._BUFFER_DATA,
    "Buffer, rank": ffi._BUFFER_RANK,
    "Buffer, dims": ffi._BUFFER_DIMS,
    "Metadata_Extension, extension_base.type": ffi._EXTENSION_TYPE,
    "Metadata_Extension, metadata": ffi._EXTENSION_METADATA,
    "Metadata, api_version.major_version": ffi._METADATA_VERSION,
    "Metadata, api_version.minor_version": ffi._METADATA_VERSION + 0.5,
    "Metadata, traits": ffi._METADATA_TRAITS,
    "Api, XLA_FFI_Error_Create": ffi._API_CREATE_ERROR,
    "Api, XLA_FFI_Error_Destroy": ffi._API_DESTROY_ERROR,
    "Api, XLA_FFI_ThreadPool_Schedule": ffi._API_SCHEDULE,
    "Error_Create_Args, extension_start": ffi._REQUEST_EXTENSION,
    "Error_Create_Args, message": ffi._REQUEST_FIELDS,
    "Error_Create_Args, errc": ffi._REQUEST_FIELDS + 1,
    "Error_Destroy_Args, error": ffi._REQUEST_FIELDS,
    "ThreadPool_Schedule_Args, ctx": ffi._REQUEST_FIELDS,
    "ThreadPool_Schedule_Args, task": ffi._REQUEST_FIELDS + 1,
    "ThreadPool_Schedule_Args, data": ffi._REQUEST_FIELDS + 2,
}
CONSTANTS = {
    "Args_STRUCT_SIZE": 8 * ffi._LIST_WORDS,
    "Rets_STRUCT_SIZE": 8 * ffi._LIST_WORDS,
    "Buffer_STRUCT_SIZE": 8 * ffi._BUFFER_WORDS,
    "ThreadPool_Schedule_Args_STRUCT_SIZE": 8 * (ffi._REQUEST_FIELDS + 3),
    "DataType_PRED": ffi._PRED,
    "DataType_U8": ffi._U8,
    "DataType_C64": ffi._C64,
    "Extension_Metadata": ffi._ASKS_FOR_METADATA,
    "Error_Code_FAILED_PRECONDITION": ffi._FAILED_PRECONDITION,
}


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_positions_agree_with_the_header_that_jaxlib_ships(tmp_path):
    expected = {f"offsetof(XLA_FFI_{field})": int(8 * word) for field, word in FIELDS.items()}
    expected |= {f"XLA_FFI_{name}": value for name, value in CONSTANTS.items()}
    prints = "".join(f'printf("%d\\n", (int) {expression});' for expression in expected)
    source = tmp_path / "layout.c"
    source.write_text(f'#include <stdio.h>\n#include "{HEADER}"\nint main() {{ {prints} }}')
    subprocess.run(["cc", "-I", INCLUDE, source, "-o", tmp_path / "layout"], check=True)
    printed = subprocess.check_output(tmp_path / "layout").split()
    assert dict(zip(expected, map(int, printed), strict=True)) == expected


def test_the_declared_version_is_no_newer_than_the_header():
    text = (INCLUDE / HEADER).read_text()
    major, minor = map(int, re.findall(r"#define XLA_FFI_API_M\w+ (\d+)", text))
    declared_minor, declared_major = divmod(ffi._VERSION, 1 << 32)
    assert declared_major == major
    assert declared_minor <= minor


def test_a_frame_whose_structs_have_other_sizes_is_not_read():
    has_expected_layout = numba.njit(lambda frame: ffi.has_expected_layout(frame))

    def accepts(frame_size=168, arguments_size=40, api_size=192, buffer_size=48):
        api = np.int64([api_size])
        buffer = np.int64([buffer_size])
        buffers = np.int64([buffer.ctypes.data])
        frame = np.zeros(21, np.int64)
        frame[[0, 5, 10]] = frame_size, arguments_size, 40
        frame[[ffi._FRAME_API, ffi._FRAME_ARGUMENTS]] = api.ctypes.data, buffers.ctypes.data
        return has_expected_layout(frame.ctypes.data)

    assert accepts()
    assert accepts(frame_size=400, api_size=400, buffer_size=400)
    assert not accepts(frame_size=64)
    assert not accepts(arguments_size=48)
    assert not accepts(api_size=80)
    assert not accepts(buffer_size=40)


def test_a_program_names_a_kernel_by_its_name_alone():
    number = zlib.crc32(b"jaxboost.trees.kernels.cpu.fixed_point.sum_by_leaf") >> 1 | 1
    program = jax.jit(lambda ones: cpu.sum_by_leaf(ones, None, 1)).lower(jnp.ones((1, 16)))
    assert f"dense<{number}>" in program.as_text()


def test_no_two_kernels_have_one_number():
    numbers = dispatch._table[: 2 * len(dispatch._loaded) : 2]
    assert len(set(numbers)) == len(numbers) > 10


def test_calling_a_kernel_that_is_not_loaded_is_an_error():
    call = jax.ffi.ffi_call(dispatch._dispatch, jax.ShapeDtypeStruct((1,), jnp.int32))
    with pytest.raises(jax.errors.JaxRuntimeError, match="has not been imported"):
        jax.block_until_ready(call(np.int32(2)))


@pytest.mark.parametrize(
    "error",
    [ImportError("no populate_array"), numba.TypingError("no match"), RuntimeError("bad LLVM IR")],
    ids=lambda error: type(error).__name__,
)
def test_falls_back_if_the_kernels_cannot_be_compiled(monkeypatch, error):
    def fail(name):
        raise error

    monkeypatch.setattr(kernels.importlib, "import_module", fail)
    with pytest.warns(RuntimeWarning, match=f"{type(error).__name__}(?s:.*)portable"):
        assert kernels._cpu_kernels.__wrapped__() == Portable()


def test_numba_is_left_as_it_was_for_other_code():
    assert not event._registered["numba:compile"]
    with pytest.raises(numba.TypingError, match="Untyped global name 'where'"):
        numba.njit(eval("lambda x: where(x > 0, x, x)", {"where": jnp.where}))(1.0)


def test_compiling_is_announced_once(monkeypatch, capsys):
    monkeypatch.setattr(compiler._AnnouncingCompiler, "has_announced", False)
    assert numba.njit(lambda x: x + 1)(1) == 2
    assert capsys.readouterr().err == ""
    for _ in range(2):
        numba.njit(pipeline_class=compiler._AnnouncingCompiler)(lambda x: x + 1)(1)
    assert capsys.readouterr().err.count("compiling CPU kernels") == 1


def test_cached_kernels_run_without_readying_the_compiler():
    code = """
        import sys, scipy.sparse, jaxboost as jb
        from tests.support import sparse_table, squared

        assert "jaxboost.native.jobs" not in sys.modules  # so importing has compiled nothing
        X, y = sparse_table(300)
        for table, method in ((X, "exact"), (scipy.sparse.csr_matrix(X), "hist")):
            model = jb.train(squared, table, y, n_estimators=1, tree_method=method)
            print(model.predict(table).sum())
        print("numba.np.linalg" in sys.modules)
    """
    first, _ = run_python(code)
    second, notice = run_python(code)
    assert "compiling" not in notice
    assert second.split() == [*first.split()[:2], "False"]
