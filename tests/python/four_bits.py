"""Random 4-bit weights as checkpoints hold them, and the values that they stand for."""

import torch

GROUPS = {"int4": 128, "mxfp4": 32, "nvfp4": 16}
E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]


def nibbles(codes):
    return torch.stack([codes & 15, codes >> 4], -1).flatten(-2)


def random_parts(format, *shape, device="cpu", group=None, has_zeros=False):
    """The arguments of `pack`. The scales are powers of two, so products with small integers are exact."""
    *rows, k = shape
    group = group or GROUPS[format]
    exponents = torch.randint(-2, 1, (*rows, -(-k // group)), device=device)
    parts = {"codes": torch.randint(256, (*rows, k // 2), dtype=torch.uint8, device=device), "group": group}
    if format == "mxfp4":
        return parts | {"scale": (exponents + 127).to(torch.uint8)}
    if format == "nvfp4":
        outer = 2.0 ** torch.randint(-1, 2, rows, device=device)
        return parts | {"scale": (2.0**exponents).to(torch.float8_e4m3fn), "global_scale": outer}
    if has_zeros:
        parts["zero"] = torch.randint(16, exponents.shape, dtype=torch.uint8, device=device)
    return parts | {"scale": (2.0**exponents).bfloat16()}


def values_of(format, codes, scale, group, zero=None, global_scale=None):
    codes = nibbles(codes).long()

    def for_each_k(by_group):
        return by_group.float().repeat_interleave(group, -1)[..., : codes.shape[-1]]

    if format == "int4":
        return (codes - (8 if zero is None else for_each_k(zero))) * for_each_k(scale)
    values = torch.tensor(E2M1 + [-value for value in E2M1], device=codes.device)[codes]
    if format == "mxfp4":
        return values * 2 ** (for_each_k(scale) - 127)
    return values * for_each_k(scale) * global_scale[..., None]
