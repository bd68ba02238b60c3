"""The quadratic form for kernels of inner products, which are no function of the distance."""

from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .._runtime.modes import no_autocast, transforming
from .._runtime.scratch import working_bytes


def cubic(products: Tensor, dim: int) -> Tensor:
    """(x·y / dim + 1)³ − 1, without cancellation."""
    t = products / dim
    return t * (3 + t * (3 + t))


def product_form(z: Tensor, v: Tensor, mix: Tensor, gammas: Tensor, kernel: str, unbiased: bool) -> Tensor:
    """As ``quadratic_form``, with any leading dimensions. ``unbiased`` leaves out the diagonal."""
    with no_autocast(z.device):
        if kernel == "linear":
            z = z.to(v.dtype)
            if not unbiased:  # Moving all rows then changes nothing, and spares the sums a cancellation.
                z = z - z.detach().mean(-2, keepdim=True)
            sums, gamma = v.mT @ z, gammas.mean(-1)[..., None, None]
            grams, diagonal = gamma * sums @ sums.mT, gamma * z.square().sum(-1, keepdim=True)
        else:
            step = max(1, working_bytes() // (64 * z[..., 0].numel()))
            again = step < z.shape[-2] and not transforming()  # Backward then recomputes each chunk.
            parts = [
                checkpoint(_cubic_sums, *each, z, v, gammas, use_reentrant=False)
                if again
                else _cubic_sums(*each, z, v, gammas)
                for each in zip(z.split(step, -2), v.split(step, -2), strict=True)
            ]
            grams, diagonal = (
                sum(parts[1:], parts[0]),
                _mean_cubic(z.square().sum(-1, keepdim=True), gammas, z.shape[-1]),
            )
        return (mix * (grams - v.mT @ (diagonal * v) if unbiased else grams)).sum((-2, -1))


def _mean_cubic(products: Tensor, gammas: Tensor, dim: int) -> Tensor:
    values = [cubic(products * gamma, dim) for gamma in gammas[..., None, None].unbind(-3)]
    return sum(values[1:], values[0]) / len(values)


def _cubic_sums(rows: Tensor, weights: Tensor, z: Tensor, v: Tensor, gammas: Tensor) -> Tensor:
    with no_autocast(z.device):
        return weights.mT @ _mean_cubic((rows @ z.mT).to(v.dtype), gammas, z.shape[-1]) @ v
