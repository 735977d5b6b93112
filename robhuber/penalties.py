"""The penalties. Subclass `Penalty` for another, and list it in ``BY_NAME`` to give it a name."""

from robhuber._solver.penalties import BY_NAME, L1, MCP, SCAD, CappedL1, Penalty

__all__ = ["BY_NAME", "L1", "MCP", "SCAD", "CappedL1", "Penalty"]
