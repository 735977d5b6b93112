"""The kernels of the sparse factorisation, which run the jobs that `schedule` lists.

For a panel with columns S and rows R below them, the factor L and the inverse Z of ``L L'`` obey

    L_SS L_SS' = A_SS      L_RS = A_RS L_SS'^-1      A_RR -= L_RS L_RS'
    M = L_RS L_SS^-1       Z_RS = -Z_RR M            Z_SS = (L_SS L_SS')^-1 - Z_RS' M

The second line is Takahashi's recurrence. It runs from the last panel to the first, and reads Z
only where the factor has entries.

Entries far from the matrix's own decay geometrically, and denormal numbers are slow on many
processors. So the matrix is scaled to a diagonal near 1, and what falls below ``tiny`` is set to 0.
"""

import numpy as np

from robhuber._linalg.fortran import GEMM, LOWER, RIGHT, TRMM, TRSM, N, T, call
from robhuber._runtime.arrays import Array
from robhuber._runtime.launch import ParallelKernel, bare_kernel, inner_kernel, next_ticket

# OpenBLAS leaves its own threads asleep for a product of up to this many multiplications. Once
# woken, they would take the cores from the lanes.
_TILE_SIZE = 2**19 - 1
_TILE_ROWS, _TILE_TERMS = 64, 128
_STRIP = 16  # columns of a panel that are factored by plain loops, between two products
# A launch's ``state`` holds the next job's number and, here, whether a pivot was not positive.
FAILED = 1


@ParallelKernel
def load(
    lane: int,
    lanes: int,
    values: Array,
    rows: Array,
    cols: Array,
    unit: Array,
    at: Array,
    numbers: Array,
) -> None:
    for e in range(at.size * lane // lanes, at.size * (lane + 1) // lanes):
        numbers[at[e]] = values[e] * (unit[rows[e]] * unit[cols[e]])


@ParallelKernel
def read(
    lane: int,
    lanes: int,
    numbers: Array,
    rows: Array,
    cols: Array,
    unit: Array,
    at: Array,
    out: Array,
) -> None:
    for e in range(at.size * lane // lanes, at.size * (lane + 1) // lanes):
        out[e] = numbers[at[e]] * (unit[rows[e]] * unit[cols[e]])


@inner_kernel
def _multiply(
    blas: Array,
    is_tiled: bool,
    right_option: int,
    shape: tuple[int, int, int],
    times: float,
    left: Array,
    left_stride: int,
    right: Array,
    right_stride: int,
    keep: float,
    out: Array,
    out_stride: int,
) -> None:
    """``out = keep * out + times * left @ right``, for (rows, columns, terms) stored by columns."""
    rows, columns, terms = shape
    if not (rows and columns and terms):
        return
    down, across, deep = shape
    if is_tiled:
        down, deep = min(rows, _TILE_ROWS), min(terms, _TILE_TERMS)
        across = min(columns, _TILE_SIZE // (down * deep))
        down *= _TILE_SIZE // (down * deep * across)
    column_step, term_step = (right_stride, 1) if right_option == N else (1, right_stride)
    for i in range(0, rows, down):
        for j in range(0, columns, across):
            for k in range(0, terms, deep):
                sizes = min(down, rows - i), min(across, columns - j), min(deep, terms - k)
                factors = (
                    left[i + k * left_stride :],
                    left_stride,
                    right[j * column_step + k * term_step :],
                    right_stride,
                )
                result = out.dtype.type(1.0 if k else keep), out[i + j * out_stride :], out_stride
                call(
                    blas[GEMM], (N, right_option, *sizes, out.dtype.type(times), *factors, *result)
                )


@inner_kernel
def _drop_tiny(numbers: Array, count: int, tiny: float) -> None:
    for i in range(count):
        numbers[i] = numbers.dtype.type(0) if abs(numbers[i]) < tiny else numbers[i]


@inner_kernel
def _factor_panel(blas: Array, is_tiled: bool, panel: Array, width: int, height: int) -> bool:
    """Factor a panel that has all its updates. False if a pivot is not positive."""
    for j in range(width):
        column, first = panel[j * (height + 1) :], j - j % _STRIP
        if j == first:
            shape, done = (height - j, min(_STRIP, width - j), j), panel[j:]
            _multiply(
                blas, is_tiled, T, shape, -1.0, done, height, done, height, 1.0, column, height
            )
        for k in range(first, j):
            earlier = panel[k * height + j :]
            weight = earlier[0]
            for i in range(height - j):
                column[i] -= weight * earlier[i]
        if not column[0] > 0:
            return False
        scale = panel.dtype.type(1) / np.sqrt(column[0])
        for i in range(height - j):
            column[i] *= scale
    return True


@ParallelKernel
def factor_jobs(
    lane: int,
    lanes: int,
    starts: Array,
    state: Array,
    steps: Array,
    panels: Array,
    places: Array,
    numbers: Array,
    workspace: Array,
    blas: Array,
    tiny: float,
) -> None:
    """Turn the matrix in ``numbers`` into its factor. A job is a run of steps with one target."""
    work, is_tiled = workspace[lane], len(workspace) > 1
    while True:
        job = next_ticket(state)
        if job >= starts.size - 1 or state[FAILED]:
            return
        for step in range(starts[job], starts[job + 1]):
            source, target, skipped, shared, place_start = steps[step]
            _, width, height, offset, _ = panels[source]
            panel = numbers[offset:]
            if source == target:
                if not _factor_panel(blas, is_tiled, panel, width, height):
                    state[FAILED] = 1
                _drop_tiny(panel, width * height, tiny)
                continue

            _, _, stride, target_offset, _ = panels[target]
            count, place, part = height - skipped, places[place_start:], panel[skipped:]
            is_one_run = place[count - 1] - place[0] == count - 1  # in the target too
            keep, out, out_stride = 0.0, work, count
            if is_one_run:
                keep, out, out_stride = (
                    1.0,
                    numbers[target_offset + place[0] * (stride + 1) :],
                    stride,
                )
            # The target's share of -L_RS L_RS'.
            shape = count, shared, width
            _multiply(
                blas, is_tiled, T, shape, -1.0, part, height, part, height, keep, out, out_stride
            )
            for j in range(0 if is_one_run else shared):
                column, update = numbers[target_offset + place[j] * stride :], work[j * count :]
                for i in range(np.uint64(j), np.uint64(count)):
                    column[place[i]] += update[i]


@ParallelKernel
def prepare_jobs(
    lane: int,
    lanes: int,
    jobs: Array,
    state: Array,
    numbers: Array,
    workspace: Array,
    blas: Array,
    tiny: float,
) -> None:
    """Replace each of these panels by ``(L_SS L_SS')^-1`` and M', side by side.

    Transposed, they give products that BLAS can do without copying its operands.
    """
    is_tiled = len(workspace) > 1
    while True:
        job = next_ticket(state)
        if job >= len(jobs):
            return
        _, width, height, offset, _ = jobs[job]
        panel, root = numbers[offset:], workspace[lane]  # root is L_SS'^-1
        for j in range(width):
            column = root[j * width :]
            for i in range(width):
                column[i] = i == j
            for k in range(j):
                earlier, weight = root[k * width :], panel[k * height + j]
                for i in range(k + 1):
                    column[i] -= weight * earlier[i]
            for i in range(j + 1):
                column[i] /= panel[j * (height + 1)]
            _drop_tiny(column, j + 1, tiny)
        # With root in place of L_SS, one product gives both parts.
        copy = root[width * width :]
        for j in range(width):
            source, top, column = panel[j * height :], root[j * width :], copy[j * height :]
            for i in range(height):
                column[i] = source[i]
            for i in range(width):
                column[i] = top[i]
        shape = width, height, width
        _multiply(blas, is_tiled, T, shape, 1.0, root, width, copy, height, 0.0, panel, width)
        _drop_tiny(panel, width * height, tiny)


@ParallelKernel
def invert_jobs(
    lane: int,
    lanes: int,
    jobs: Array,
    state: Array,
    steps: Array,
    panels: Array,
    places: Array,
    prepared: Array,
    inverse: Array,
    workspace: Array,
    blas: Array,
    tiny: float,
) -> None:
    """Write Z, in the factor's layout. A job is a panel's steps, for a strip of its columns."""
    zero, is_tiled = inverse.dtype.type(0), len(workspace) > 1
    while True:
        job = next_ticket(state)
        if job >= len(jobs):
            return
        source, first_step, end_step, first, size = jobs[job]
        _, width, height, offset, _ = panels[source]
        own, sums = prepared[offset + first :], workspace[lane]  # sums is the strip of Z'
        for i in range(size * width, size * height):
            sums[i] = zero
        for i in range(width):
            for j in range(size):
                sums[i * size + j] = own[i * width + j]

        for step in range(first_step, end_step):
            _, target, skipped, shared, place_start = steps[step]
            _, _, stride, target_offset, _ = panels[target]
            count, place = height - skipped, places[place_start:]
            block = inverse[target_offset + place[0] * (stride + 1) :]
            if place[count - 1] - place[0] != count - 1:
                block = sums[size * height :]
                for j in range(shared):
                    column, copy = inverse[target_offset + place[j] * stride :], block[j * count :]
                    for i in range(np.uint64(count)):
                        copy[i] = column[place[i]]
                stride = count
            # The block is a strip of Z_RR's lower triangle, and stands for its mirror image too.
            part, out, shape = own[skipped * width :], sums[skipped * size :], (size, count, shared)
            _multiply(blas, is_tiled, T, shape, -1.0, part, width, block, stride, 1.0, out, size)
            part, block, shape = (
                part[shared * width :],
                block[shared:],
                (size, shared, count - shared),
            )
            _multiply(blas, is_tiled, N, shape, -1.0, part, width, block, stride, 1.0, out, size)

        part, whole = sums[width * size :], prepared[offset + width * width :]
        shape = size, width, height - width
        _multiply(blas, is_tiled, T, shape, -1.0, part, size, whole, width, 1.0, sums, size)
        _drop_tiny(sums, size * height, tiny)
        panel = inverse[offset:]
        for j in range(first, first + size):
            column, row = panel[j * height :], sums[j - first :]
            for i in range(j, height):
                column[i] = row[i * size]
            for i in range(j, width):  # exact symmetry, or rounding could grow from panel to panel
                panel[i * height + j] = column[i]


@bare_kernel
def apply_panels(
    panels: Array,
    rows: Array,
    numbers: Array,
    work: Array,
    blas: Array,
    tiny: float,
    operand: Array,
    count: int,
    solves: bool,
    transposed: bool,
) -> None:
    """Multiply by the factor, or solve with it, in place. ``operand`` has ``count`` in each row."""
    one, zero = numbers.dtype.type(1), numbers.dtype.type(0)
    sign = numbers.dtype.type(-1) if solves else one
    forwards = solves != transposed
    for turn in range(len(panels)):
        first, width, height, offset, row_start = panels[
            turn if forwards else len(panels) - 1 - turn
        ]
        panel, own, below = numbers[offset:], operand[first * count :], height - width
        routine = blas[TRSM if solves else TRMM]
        option = N if transposed else T  # BLAS sees the operand transposed
        triangle = (RIGHT, LOWER, option, N, count, width, one, panel, height, own, count)
        if forwards:
            call(routine, triangle)
        if not transposed:
            shape = (N, T, count, below, width, sign)
            call(blas[GEMM], (*shape, own, count, panel[width:], height, zero, work, count))
        for i in range(below):
            row, other = operand[rows[row_start + width + i] * count :], work[i * count :]
            for j in range(count):
                if transposed:
                    other[j] = row[j]
                else:
                    row[j] += other[j]
        if transposed:
            shape = (N, N, count, width, below, sign)
            call(blas[GEMM], (*shape, work, count, panel[width:], height, one, own, count))
        if not forwards:
            call(routine, triangle)
        _drop_tiny(own, width * count, tiny)
