"""The ops that route rows to experts, and sum the experts' outputs."""

from enum import IntEnum
from typing import Annotated

from torch import Tensor

from kvrelay_kernels.checks import require, require_indices
from kvrelay_kernels.ops.compute import ROWS, Compute
from kvrelay_kernels.ops.operands import Routes


class Scoring(IntEnum):
    """How a router's scores become weights."""

    SOFTMAX = 0
    SIGMOID = 1
    ROOT_SOFTPLUS = 2


class Route(Compute):
    """Chooses each row's top-k experts, lower id first among equals, and their weights."""

    scores: Annotated[Tensor, ROWS, "routes.experts"]
    routes: Routes
    renormalize: bool
    """The weights are divided by their sum over the chosen experts."""
    scale: float = 1
    scoring: Scoring = Scoring.SOFTMAX
    bias: Annotated[Tensor | None, "routes.experts"] = None
    """Is added to the weights, for the choice only."""
    groups: int = 1
    top_groups: int = 1
    """Only so many groups of experts may be chosen from: those whose best add up to most."""
    epsilon: float = 0
    """Is added to the sum that `renormalize` divides by."""
    best_of_group: int = 2
    """How many of a group's experts count for it: 1 or 2."""
    expert_scales: Annotated[Tensor | None, "routes.experts"] = None
    """A last factor for each expert's weight."""
    table: Annotated[Tensor | None, "batch.vocabulary", "routes.top_k"] = None
    """Each token's experts, in place of a choice."""

    def check(self) -> None:
        if self.table is not None:
            ends = [int(each) for each in self.table.aminmax()]
            require_indices("expert", ends, self.routes.experts)
        experts, groups, kept = self.routes.experts, self.groups, self.top_groups
        plain = self.bias is None and self.table is None
        require(self.scoring != Scoring.SOFTMAX or plain, "a softmax has no bias or table")
        fits = 0 < kept <= groups and not experts % groups and self.best_of_group in (1, 2)
        fits = fits and (kept == groups or experts >= groups * self.best_of_group)
        enough = fits and self.routes.top_k <= kept * experts // groups
        require(
            enough, f"cannot pick {self.routes.top_k} of {experts} from {kept} of {groups} groups"
        )


class RouteToAll(Compute):
    """Sends each row to every expert, in order. A matmul then gives each head its own matrix."""

    routes: Routes

    def check(self) -> None:
        require(self.routes.top_k == self.routes.experts, "the routes leave experts out")


class Combine(Compute):
    """out (+)= the sum of each row's assignments in x, best expert first."""

    x: Annotated[Tensor, "routes.max_assignments", "width"]
    routes: Routes
    out: Annotated[Tensor, ROWS, "width"]
    accumulate: bool = True
    weighs: bool = True
    """Each is multiplied by its weight."""
