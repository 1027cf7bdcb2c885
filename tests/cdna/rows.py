"""The 68 combinations in Composable Kernel's dispatcher, and the instructions that ours should issue."""

from itertools import product
from typing import NamedTuple

from harness import kernel

CPP_TYPES = {
    "f32": "float",
    "f16": "F16",
    "bf16": "Bf16",
    "fp8": "Fp8",
    "bf8": "Bf8",
    "i8": "Int8",
    "i32": "int",
}


class Row(NamedTuple):
    a: str
    b: str
    m: int
    n: int
    k: int
    transpose_c: int = 0
    swizzle_a: int = 0
    sparse: int = 0
    accesses: int = 1

    @property
    def name(self):
        return "row_" + "_".join(map(str, self))

    @property
    def sum(self):
        return "i32" if self.a == "i8" else "f32"

    @property
    def gemm(self):
        types = [CPP_TYPES[name] for name in (self.a, self.b, self.sum)]
        return f"WarpGemm<{', '.join([*types, *map(str, self[2:])])}>"

    def kernel(self, scales="none"):
        return kernel(
            f"{self.name}_{scales}", f"multiply<{self.gemm}, {self.n}, {self.k}, Scales::{scales}>(memory)"
        )

    def opcodes(self, chip):
        side = min(self.m, self.n)
        if self.sparse:
            return [f"v_smfmac_f32_{side}x{side}x{self.k}_f16"]
        if side == 4:
            return [f"v_mfma_f32_4x4x4_16b_{self.a}"] * (self.k // 4)
        # side * depth of the instruction that both chips have, and of the one that gfx950 adds.
        common, added = {"f32": (64, 0), "f16": (256, 512), "bf16": (256, 512)}.get(self.a, (512, 2048))
        area = added if chip == "gfx950" and side * self.k == added else common
        formats = self.a
        if self.a in ("fp8", "bf8"):
            formats = f"{self.b}_{self.a}" if self.transpose_c else f"{self.a}_{self.b}"
        opcode = f"v_mfma_{self.sum}_{side}x{side}x{area // side}_{'f8f6f4' if area == 2048 else formats}"
        return [opcode] * (side * self.k // area)


FP8_PAIRS = list(product(["fp8", "bf8"], repeat=2))
F8F6F4_SHAPES = [(16, 16, 128), (32, 32, 64)]


def all_rows():
    for t in ("f16", "bf16"):
        for side, transpose_c in product((32, 16), (0, 1)):
            yield Row(t, t, side, side, 256 // side, transpose_c)
            yield from (Row(t, t, side, side, 512 // side, transpose_c, accesses=n) for n in (1, 2))
        yield from (Row(t, t, 4, 64, 16), Row(t, t, 64, 4, 16))
        yield from (Row(t, t, 32, 32, k, swizzle_a=1) for k in (8, 16))
    yield from (Row("f16", "f16", side, side, 512 // side, sparse=1) for side in (32, 16))
    for pair in FP8_PAIRS:
        yield from (Row(*pair, 32, 32, 16, transpose_c) for transpose_c in (0, 1))
        yield from (Row(*pair, *shape, accesses=n) for shape in F8F6F4_SHAPES for n in (1, 4))
    for t in ("fp8", "bf8"):
        yield from (Row(t, t, *shape) for shape in [(32, 32, 32), (16, 16, 32), (16, 16, 64)])
    yield from (Row("i8", "i8", side, side, 512 // side, t) for side in (32, 16) for t in (0, 1))


ROWS = list(all_rows())

# The same rules give many more. These are the ones that take a path of their own.
FURTHER_ROWS = [
    Row("f32", "f32", 16, 16, 8),
    Row("f16", "f16", 4, 64, 8, transpose_c=1),
    Row("bf16", "bf16", 64, 4, 8, transpose_c=1, accesses=2),
    Row("f16", "f16", 16, 16, 32, sparse=1, accesses=2),
    Row("fp8", "bf8", 16, 16, 128, transpose_c=1, accesses=2),
]

SCALED_ROWS = [Row("fp8", "bf8", *shape, t, accesses=2) for shape in F8F6F4_SHAPES for t in (0, 1)]
