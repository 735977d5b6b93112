"""The array type of every annotation."""

from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]
