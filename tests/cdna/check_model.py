"""Holds the CPU model against AMD's tables of layouts, and against registers saved from its emulator."""

import re
import tarfile

import numpy as np
import pytest
from harness import CHIPS, Module, kernel, numpy_type, outside_data, read_table

# Where the saved vectors keep a lane's registers: the offset of lane 0, and the bytes from lane to lane.
REGISTERS = {"A": (0, 32), "B": (2048, 32), "K": (4096, 4), "D": (8192, 64)}
SIZE = 12288

PRELUDE = """
template <class T, int kSize> using Registers = T __attribute__((ext_vector_type(kSize)));
#define AT(offset, pitch, ...) *(__VA_ARGS__*)(memory + offset + pitch * __builtin_amdgcn_workitem_id_x())
"""


class Instruction:
    def __init__(self, opcode):
        self.opcode = opcode
        self.side, self.depth = map(int, re.search(r"(\d+)x\d+x(\d+)", opcode).groups())
        self.sum, *inputs = re.findall(r"_(f32|i32|f16|bf16|fp8|bf8|i8)", opcode)
        self.types = {"A": inputs[0], "B": inputs[-1], "D": self.sum}
        self.is_sparse = "smfmac" in opcode

    def kernel(self):
        """The model reads of an operand only what the instruction does."""
        builtin = "__builtin_amdgcn_" + self.opcode
        modifiers = "AT(4096, 4, int), 0, 0" if self.is_sparse else "0, 0, 0"
        if "f8f6f4" in self.opcode:
            builtin = f"__builtin_amdgcn_mfma_scale_f32_{self.side}x{self.side}x{self.depth}_f8f6f4"
            scales = "0, AT(4096, 4, int), 0, AT(4352, 4, int)" if "scale" in self.opcode else "0, 0, 0, 0"
            modifiers = f"{int(self.types['A'] == 'bf8')}, {int(self.types['B'] == 'bf8')}, {scales}"
        elif self.types["A"] in ("f16", "bf16") and self.side * self.depth <= 256:  # the older spelling
            builtin = re.sub(r"(_16b)?_(b?f16)$", r"\2", builtin).replace("bf16", "bf16_1k")
        sum_type = "int" if self.sum == "i32" else "float"
        sums = f"AT(8192, 64, Registers<{sum_type}, {16 if self.side == 32 else 4}>)"
        operands = "AT(0, 32, Registers<int, 8>), AT(2048, 32, Registers<int, 8>)"
        return kernel(self.opcode, f"{sums} = {builtin}({operands}, {sums}, {modifiers})")


def module_of(opcodes, chip):
    return Module(PRELUDE + "".join(Instruction(opcode).kernel() for opcode in opcodes), chip)


@pytest.mark.parametrize(("chip", "count"), [("gfx942", 18), ("gfx950", 32)])
def test_saved_registers_are_reproduced_bit_for_bit(chip, count):
    with tarfile.open(outside_data("rocjitsu-vectors.tar.gz")) as archive:
        files = {member.name: archive.extractfile(member).read() for member in archive if member.isfile()}
    opcodes = re.findall(rf"io_{chip}/k_(\w+)\.in", " ".join(files))
    assert len(opcodes) == count
    module = module_of(opcodes, chip)
    for opcode in opcodes:
        before, after = (files[f"io_{chip}/k_{opcode}.{end}"] for end in ("in", "out"))
        assert before != after
        assert module.run(opcode, before) == after, opcode


def place(memory, entry, value):
    first, pitch = REGISTERS[entry["operand"]]
    at = first + pitch * entry["lane"] + 4 * entry["reg"]
    word = memory[at : at + 4].view(np.uint32)
    word |= int.from_bytes(value.tobytes(), "little") << entry["bit_lo"]


def registers_of(table, matrices, kept):
    """`kept` is null, or the two places in each four of a sparse A."""
    memory = np.zeros(SIZE, np.uint8)
    for entry in table:
        operand, block, row, col = (entry[key] for key in ("operand", "block", "row", "col"))
        if operand == "K":
            low, high = kept[row, col // 4]
            place(memory, entry, np.uint8(low | high << 2))
        elif operand == "A" and kept is not None:
            place(memory, entry, matrices["A"][block, row, col // 4 * 4 + kept[row, col // 4]])
        else:
            place(memory, entry, matrices[operand][block, row, col])
    return memory.tobytes()


@pytest.mark.parametrize("chip", CHIPS)
def test_amds_layouts_give_the_product(chip):
    tables = {path.stem.removeprefix("v_"): read_table(path) for path in outside_data("cdna3").glob("*.csv")}
    assert len(tables) == 18
    module = module_of(tables, chip)
    random = np.random.default_rng(1)
    for opcode, table in tables.items():
        op = Instruction(opcode)
        blocks = 16 if op.side == 4 else 1
        shapes = {"A": (op.side, op.depth), "B": (op.depth, op.side), "D": (op.side, op.side)}
        values = {name: random.integers(-7, 8, (blocks, *shape)) for name, shape in shapes.items()}
        kept = None
        if op.is_sparse:
            order = random.random((op.side, op.depth // 4, 4)).argsort()
            kept = np.sort(order[..., :2])
            np.put_along_axis(values["A"].reshape(order.shape), order[..., 2:], 0, axis=2)
        before = {name: matrix.astype(numpy_type(op.types[name], chip)) for name, matrix in values.items()}
        after = before | {"D": (values["D"] + values["A"] @ values["B"]).astype(before["D"].dtype)}
        assert module.run(opcode, registers_of(table, before, kept)) == registers_of(table, after, kept), (
            opcode
        )
