"""Plan a Cholesky factorisation once for a pattern, then factor many matrices of that pattern.

Passing ``plan.factor`` is what "positive definite" means throughout the package. Costs here are
those of `elimination`: the flops of a large matrix product that takes the same time.
"""

from robhuber._linalg.dense import REMEDY, DensePlan
from robhuber._linalg.elimination import find_supernodes, one_supernode
from robhuber._linalg.interface import Factor, Plan
from robhuber._linalg.ordering import minimum_degree_order
from robhuber._linalg.packed import packed_indices
from robhuber._linalg.products import LARGEST_SYMMETRIC
from robhuber._linalg.sparse import PLANNING_BYTES, SparsePlan
from robhuber._runtime.arrays import Array
from robhuber._runtime.memory import require

__all__ = ["Factor", "Plan", "plan_factorisation", "plan_packed"]

# Below this size a dense factor and its inverse take under half a millisecond, and the sparse
# kernels are not worth compiling.
_LEAST_SPARSE = 200
# With this share of its entries present, a connected pattern's factor is all but full.
_PLAINLY_DENSE = 1 / 3
_LAPACK_SHARE = 0.8  # LAPACK's time for a dense matrix, over that of our panels
_PLANNING_COST, _PLANNING_COST_PER_ENTRY = 2e7, 5e3  # about 1.5 ms, and 0.4 microseconds


def plan_factorisation(size: int, rows: Array, cols: Array, uses: int = 20) -> Plan:
    """The faster of the dense and the sparse plan, for about ``uses`` factorisations.

    ``rows`` and ``cols`` list entries of the lower triangle: in any order, each once, and with the
    whole diagonal. MemoryError if the factor cannot fit.
    """
    if size < _LEAST_SPARSE:
        return DensePlan(size, rows, cols)
    require(PLANNING_BYTES * rows.size, f"ordering {rows.size} non-zero entries", REMEDY)
    supernodes = one_supernode(size)
    fits_lapack = size <= LARGEST_SYMMETRIC
    dense_cost = supernodes.cost * (_LAPACK_SHARE if fits_lapack else 1.0)
    planning_cost = _PLANNING_COST + _PLANNING_COST_PER_ENTRY * rows.size
    # The ordering may find nothing, so it is tried only where it could save twice what it costs.
    if rows.size < _PLAINLY_DENSE * size**2 / 2 and uses * dense_cost > 2 * planning_cost:
        found = find_supernodes(minimum_degree_order(size, rows, cols), rows, cols)
        if found.cost < dense_cost:
            return SparsePlan(found, rows, cols)
    return DensePlan(size, rows, cols) if fits_lapack else SparsePlan(supernodes, rows, cols)


def plan_packed(size: int) -> Plan:
    """The plan for a whole packed triangle."""
    if size <= LARGEST_SYMMETRIC:
        return DensePlan(size)
    needed = (8 + PLANNING_BYTES) * size**2 // 2
    require(needed, f"the Cholesky factor of {size} linked columns", REMEDY)
    return SparsePlan(one_supernode(size), *packed_indices(size))
