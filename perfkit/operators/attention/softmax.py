"""Online softmax: attention over part of the keys, and the merging of parts."""

from typing import NamedTuple

import torch
from torch import Tensor
from typing_extensions import Self

from perfkit.kernels.products import dot_rows
from perfkit.operators.attention.reference import Attended
from perfkit.operators.batch.quant import LATENT_DIM


class Partial(NamedTuple):
    """By head: the sum of values weighted by `exp(logit - max)`, that max, and the sum of the weights."""

    weighted: Tensor
    max: Tensor
    sum: Tensor

    @classmethod
    def over(cls, logits: Tensor, keys: Tensor, repeats: Tensor | None = None) -> Self:
        """Return the part for one tile of keys. Overwrites `logits`, in which -inf masks a key."""
        # With a finite lower bound, a fully masked row gets weights of 0 and not NaN.
        largest = logits.amax(1).clamp_(min=torch.finfo(torch.float32).min)
        weights = logits.sub_(largest[:, None]).exp_()
        if repeats is not None:
            weights *= repeats
        # Copying the latent columns out would take longer than also multiplying the rope columns.
        return cls(dot_rows(weights, keys.T)[:, :LATENT_DIM], largest, weights.sum(1))

    @classmethod
    def of_sinks(cls, sinks: Tensor) -> Self:
        """Return the part for the sinks. A sink is a logit with no value."""
        return cls(sinks.new_zeros(len(sinks), LATENT_DIM), sinks, torch.ones_like(sinks))

    def merged(self, other: "Partial") -> "Partial":
        largest = torch.maximum(self.max, other.max)
        rescale, other_rescale = (self.max - largest).exp_(), (other.max - largest).exp_()
        weighted = (self.weighted * rescale[:, None]).addcmul_(other.weighted, other_rescale[:, None])
        return Partial(weighted, largest, self.sum * rescale + other.sum * other_rescale)

    def finished(self) -> Attended:
        # The largest logit has weight 1, so the sum is below 1 only in a row with no key, where it is 0.
        out = self.weighted / self.sum.clamp(min=1)[:, None]
        return Attended(out, self.max.masked_fill(self.sum == 0, 0), self.sum)


def merge(so_far: Partial | None, part: Partial) -> Partial:
    return part if so_far is None else so_far.merged(part)
