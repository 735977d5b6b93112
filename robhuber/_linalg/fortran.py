"""Call SciPy's BLAS from a kernel, on parts of arrays and without copies."""

import ctypes
from functools import cache
from typing import Any

import numpy as np
from numba import config, types
from numba.core import cgutils
from numba.extending import get_cython_function_address, intrinsic

from robhuber._runtime.arrays import Array

NAMES = "gemm", "trsm", "trmm"
GEMM, TRSM, TRMM = range(len(NAMES))
# Fortran's options: as it is, transposed; the lower triangle; from the right.
N, T, LOWER, RIGHT = np.frombuffer(b"NTLR", np.uint8)


@cache
def routines(dtype: np.dtype) -> Array:
    """The addresses of SciPy's routines. Kernels take them as data, and so can be cached."""
    letter = "s" if dtype == np.float32 else "d"
    return np.array(
        [get_cython_function_address("scipy.linalg.cython_blas", letter + name) for name in NAMES]
    )


def _interpreted_call(address: int, arguments: tuple) -> None:
    """Call the Fortran routine at ``address`` with a tuple of arrays and scalars, by reference.

    SciPy's integers have 32 or 64 bits, depending on its build. Each gets a slot of 64, whose
    first half is the same number in 32, since every platform of Numba's is little-endian.
    """
    given = [np.asarray(a) for a in arguments]
    slots = [a.astype(np.int64) if a.dtype.kind == "i" else a for a in given]
    routine = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * len(slots))(int(address))
    routine(*[slot.ctypes.data for slot in slots])


@intrinsic
def _compiled_call(typing_context: Any, address: Any, arguments: Any) -> Any:
    """The same call, as machine code."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        pointers = []
        for kind, value in zip(arguments, cgutils.unpack_tuple(builder, values[1]), strict=True):
            if isinstance(kind, types.Array):
                pointer = context.make_array(kind)(context, builder, value).data
            else:
                if isinstance(kind, types.Integer):
                    value = context.cast(builder, value, kind, types.int64)
                pointer = cgutils.alloca_once_value(builder, value)
            pointers.append(builder.bitcast(pointer, cgutils.voidptr_t))
        routine = cgutils.ir.FunctionType(cgutils.ir.VoidType(), [p.type for p in pointers])
        builder.call(builder.inttoptr(values[0], routine.as_pointer()), pointers)

    return types.void(address, arguments), generate


call = _interpreted_call if config.DISABLE_JIT else _compiled_call
