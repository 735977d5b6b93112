"""The result of `edges`: the pairs that were found, as a table, a matrix or modules."""

import sys
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import scipy.sparse

from robhuber._edges.eigengenes import count_scores, module_loadings, table_scores
from robhuber._edges.modules import find_modules
from robhuber._input.arguments import check_same_order, read_number, whole_number
from robhuber._input.labels import Labels, check_same_columns, is_instance, row_labels
from robhuber._noise.autocorrelation import NOTABLE
from robhuber._runtime.arrays import Array


@dataclass(eq=False, repr=False, kw_only=True)
class Edges:
    """The pairs of columns that are correlated, each once. ``len()`` counts them.

    Attributes
    ----------
    rows, cols : int32 ndarray
        The positions of each edge's two columns in X, with ``rows < cols``.
    correlation : ndarray
        Robust, and not shrunk. With ``depth`` it is that of the rates, and NaN if a column varies
        no more than Poisson noise does.
    p_value : ndarray
        Two-sided, against no correlation, and rounded up to three digits.
    q_value : ndarray
        The least ``fdr`` at which the edge is found.
    fdr : float
        As it was asked for.
    effective_rows : float
        How many independent rows a typical pair without gaps rests on, once its mean, the
        covariates, the factors, the weights and autocorrelation have taken their share.
    dependence : float
        How many neighbouring rows are worth one independent row, for a typical pair.
    n_columns : int
        X's number of columns.
    labels : sequence or None
        Their labels, if X had any.
    """

    rows: Array
    cols: Array
    correlation: Array
    p_value: Array
    q_value: Array
    fdr: float
    effective_rows: float
    dependence: float
    n_columns: int
    labels: Labels

    _VALUES: ClassVar[tuple[str, ...]] = ("correlation", "p_value", "q_value")

    def to_frame(self) -> Any:
        """A pandas table with a row for each edge, in the order of the arrays.

        Its columns are ``source`` and ``target``, which hold labels if X had any, and then the
        other arrays.
        """
        import pandas

        ends: dict[str, Any] = {"source": self.rows, "target": self.cols}
        if self.labels is not None:
            labels = pandas.Index(self.labels, tupleize_cols=False).to_flat_index()
            ends = {name: labels.take(at) for name, at in ends.items()}
        values = {name: getattr(self, name) for name in self._VALUES}
        return pandas.DataFrame(ends | values)

    def adjacency(self) -> scipy.sparse.csr_array:
        """The signed correlations as a symmetric sparse (d, d) array, with an empty diagonal."""
        shape = (self.n_columns,) * 2
        upper = scipy.sparse.csr_array((self.correlation, (self.rows, self.cols)), shape=shape)
        return upper + upper.T

    def modules(self, min_size: int = 5, resolution: float = 1.0, *, signed: bool = False) -> Any:
        """Group the columns that are more closely linked to each other than to the rest.

        The same edges always give the same modules. An edge whose correlation is NaN has no say.

        Parameters
        ----------
        min_size : int
            A smaller group is no module.
        resolution : float
            More gives smaller modules.
        signed : bool
            Group by the positive edges alone, so that opposed columns fall in different modules.
            Otherwise negative edges count as positive ones do.

        Returns
        -------
        ndarray or series of shape (d,)
            Each column's module, from 0 for the largest, and -1 for a column in none. It is a
            series with X's labels if those came from pandas or AnnData.
        """
        settings = whole_number("min_size", min_size, 2), read_number("resolution", resolution)
        ends: Any = self.rows, self.cols, self.correlation
        counts = self.correlation > 0 if signed else ~np.isnan(self.correlation)
        ends = ends if counts.all() else [each[counts] for each in ends]
        found = find_modules(ends[0], ends[1], ends[2], self.n_columns, *settings)
        if is_instance(self.labels, "pandas", "Index"):
            return sys.modules["pandas"].Series(found, self.labels, name="module")
        return found

    def module_scores(self, X: Any, modules: Any = None, *, depth: Any = None) -> Any:
        """Each row's score on each module: its eigengene, with mean 0 and variance 1.

        A score is a weighted sum of the module's standardised columns. The weights are the leading
        eigenvector of the module's edges, with the sign that most of them have.

        Parameters
        ----------
        X : table of shape (n, d)
            These or other rows, with the same columns. Far cells are clipped, and gaps count as
            their column's mean. Covariates are not taken out.
        modules : array or series of shape (d,), optional
            What `modules` gave; by default, with its own defaults.
        depth : True or array of shape (n,), optional
            As in `edges`: X holds counts, which are divided by this and never made dense.

        Returns
        -------
        ndarray or data frame of shape (n, modules)
            A data frame with X's row labels if X came from pandas or AnnData.
        """
        check_same_columns(X, self.labels)
        check_same_order("modules", modules, self.labels, "columns")
        numbers = np.asarray(self.modules() if modules is None else modules)
        if numbers.shape != (self.n_columns,) or numbers.dtype.kind not in "iu":
            raise ValueError(
                f"modules needs a whole number for each of the {self.n_columns} columns, but has "
                f"shape {numbers.shape} and holds {numbers.dtype}"
            )
        loadings = module_loadings(self.rows, self.cols, self.correlation, numbers.astype(np.intp))
        has_counts = depth is not None and depth is not False
        scores = count_scores(X, depth, loadings) if has_counts else table_scores(X, loadings)
        if (index := row_labels(X)) is None:
            return scores
        return sys.modules["pandas"].DataFrame(scores, index).rename_axis(columns="module")

    def __len__(self) -> int:
        return self.rows.size

    def __repr__(self) -> str:
        text = (
            f"{type(self).__name__}({len(self):,} among {self.n_columns:,} columns at "
            f"fdr={self.fdr:g}, from {self.effective_rows:.0f} effective rows)"
        )
        if self.dependence < NOTABLE:
            return text
        return (
            f"{text}\nNeighbouring rows are alike, so {self.dependence:.1f} count as one. If they "
            "are only sorted, pass independent_rows=True."
        )


@dataclass(eq=False, repr=False, kw_only=True)
class Differences(Edges):
    """The pairs of columns whose correlation differs between two tables, in X's order of columns.

    Attributes
    ----------
    correlation_x, correlation_y : ndarray
        The pair's correlation in each table.
    correlation : ndarray
        The first less the second. `adjacency` and `modules` work on this.
    effective_rows, dependence : float
        The two tables' rows together, and the larger of their dependences.

    The others are those of `Edges`.
    """

    correlation_x: Array
    correlation_y: Array

    _VALUES = ("correlation_x", "correlation_y", *Edges._VALUES)
