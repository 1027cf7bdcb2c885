"""The families of works: their default shapes and sizes, and the ranges of M that a report averages."""

import math
from dataclasses import dataclass

LLAMA_8B = "6144x4096,4096x4096,28672x4096,4096x14336"
LLAMA_405B = "2304x16384,16384x2048,13312x16384,16384x6656"  # one of 8 GPUs


@dataclass(frozen=True)
class Family:
    title: str
    works: tuple[str, ...]
    shape_option: str
    shapes: str
    ms: tuple[int, ...] = ()  # Where there are none, M is part of the shape.
    range_ends: tuple[float, ...] = ()  # the largest M of each range
    m_name: str = "M"


PLAIN = Family(
    "Plain weights",
    ("fp8-tensor", "fp8-token", "fp8-block", "bf16", "f16", "int8"),
    "shape",
    f"{LLAMA_8B},{LLAMA_405B}",
    (1, 16, 32, 64, 128, 200, 256, 512, 776, 1024, 2048, 4096, 8192),
    (64, 1023, math.inf),
)
PACKED = Family(
    "Packed weights",
    ("int4", "mxfp4", "nvfp4", "int4-fp8", "lossless"),
    "shape",
    LLAMA_8B,
    (1, 16, 32, 64, 128, 256, 1024, 4096),
    PLAIN.range_ends,
)
EXPERTS = Family(
    "Mixture-of-experts layers",
    ("moe-bf16", "moe-lossless", "moe-fp8", "moe-int4", "moe-mxfp4"),
    "experts",
    # Qwen3-30B-A3B, an eighth of DeepSeek-V3, Mixtral 8x7B and gpt-oss-20b.
    "128x8x2048x768,256x8x7168x256,8x2x4096x14336,32x4x2880x2880",
    (1, 8, 32, 128, 512, 4096),
    (1, 128, 1023, math.inf),
    "tokens",
)
BATCHED = Family(
    "Batched products",
    ("batched",),
    "batches",
    "128x1x512x128,128x64x128x512,32x512x512x512,8x2048x2048x2048",
)
GROUPED = Family(
    "Grouped products",
    ("grouped",),
    "groups",
    "128x4x1536x2048,32x64x2880x2880,256x128x7168x256,8x1024x4096x14336",
)
FAMILIES = (PLAIN, PACKED, EXPERTS, BATCHED, GROUPED)
FAMILY_OF = {work: family for family in FAMILIES for work in family.works}

SHAPE_FORMS = {"shape": "NxK", "experts": "ExTOPKxHxI", "batches": "ExMxNxK", "groups": "ExMxNxK"}
ROUTINGS = ("uniform", "skewed")
