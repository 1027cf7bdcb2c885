"""Seeded routings, so that every contender gets the same."""

import torch
from torch import Tensor

HOT_EXPERTS, HOT_TOKENS = 1 / 5, 4 / 5


def draw(tokens: int, experts: int, top_k: int, is_skewed: bool, seed: int) -> Tensor:
    """The (tokens, top_k) ids, on the CPU. No token names an expert twice."""
    random = torch.Generator("cpu").manual_seed(seed)

    def uniform(*shape: int) -> Tensor:
        return torch.rand(shape, generator=random, device="cpu")

    def among(count: int) -> Tensor:
        return uniform(tokens, count).topk(top_k).indices

    if not is_skewed:
        return among(experts).int()
    hot = max(round(experts * HOT_EXPERTS), top_k)
    if experts - hot < top_k:
        raise ValueError(f"a skewed top {top_k} needs at least {2 * top_k} experts, but there are {experts}")
    ranks = torch.where(uniform(tokens, top_k) < HOT_TOKENS, among(hot), hot + among(experts - hot))
    return uniform(experts).argsort()[ranks].int()


def sequence(tokens: int, experts: int, top_k: int, is_skewed: bool) -> list[Tensor]:
    """Routings for successive calls, on the default device."""
    if tokens == 1:  # It walks through all the experts, so that it meets none again while that is in L2.
        order = draw(1, experts, experts, False, 0)
        draws = list(order[:, : experts - experts % top_k].view(-1, 1, top_k))
    else:
        draws = [draw(tokens, experts, top_k, is_skewed, seed) for seed in range(8 if tokens <= 128 else 2)]
    # Each gets its own allocation, since Triton would compile again for a pointer that is less aligned.
    return [ids.to(torch.get_default_device(), copy=True) for ids in draws]
