"""A verification query: is there an input in the region that makes every output of some clause ≤ 0?"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from medrobust.bounds.graph import Graph
from medrobust.bounds.region import Region


@dataclass(frozen=True)
class Query:
    graph: Graph
    region: Region
    """Of one row."""
    clauses: Tensor
    """A (clauses, outputs) mask. For a classifier, each clause is the true class's margin over one rival."""
    confirm: Callable[[Tensor], Tensor | None]
    """Judges a candidate on the user's own model. Returns the counterexample in the caller's form, or None."""

    @property
    def even_spec(self) -> Tensor:
        """A clause is safe if any mean of its outputs is positive. Searches start from the plain mean."""
        return self.clauses / self.clauses.sum(1, keepdim=True)

    def mixable(self, clauses: Tensor) -> Tensor | None:
        """The mask within which a search may look for a better mean, if there is any choice."""
        return clauses.float() if (self.clauses.sum(1) > 1).any() else None

    def as_means(self, spec: Tensor, clauses: Tensor) -> Tensor:
        """Whatever a search returned, as float64 weights that are a mean of the clause's outputs."""
        weights = spec.double().nan_to_num(0, 0, 0).clamp(min=1e-12) * clauses
        return weights / weights.sum(-1, keepdim=True)

    def margin(self, outputs: Tensor, clauses: Tensor) -> Tensor:
        """The largest output of each row's clause. A counterexample has none above zero."""
        return outputs.masked_fill(~clauses, -torch.inf).amax(-1)

    def counterexample(self, points: Tensor, margin: Tensor) -> Tensor | None:
        """The first of the most promising points that the caller confirms."""
        for row in margin.topk(min(3, len(margin)), largest=False).indices.tolist():
            if margin[row] <= 0 and (found := self.confirm(points[row])) is not None:
                return found
        return None
