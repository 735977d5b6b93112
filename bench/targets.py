"""A measured figure beside the bound that it should keep."""

from dataclasses import dataclass

from bench.running import table


@dataclass
class Target:
    name: str
    value: float
    least: float | None = None
    most: float | None = None
    style: str = ".2f"

    @property
    def is_met(self):
        return self.value >= self.least if self.most is None else self.value <= self.most

    def cells(self):
        bound = ("at least", self.least) if self.most is None else ("at most", self.most)
        figures = f"{self.value:{self.style}}", f"{bound[0]} {bound[1]:{self.style}}"
        return self.name, *figures, "yes" if self.is_met else "**no**"


def targets_table(targets):
    return table(["", "measured", "target", "met"], [target.cells() for target in targets])


def exit_if_missed(targets):
    if missed := ["{}: {}, not {}".format(*t.cells()) for t in targets if not t.is_met]:
        raise SystemExit("targets were missed:\n" + "\n".join(missed))
