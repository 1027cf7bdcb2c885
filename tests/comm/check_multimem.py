"""The multimem header: each legal form assembles to its instruction, and any other is refused with a rule."""

import itertools
import os
import re
import subprocess
from pathlib import Path

import pytest

INCLUDE = Path(__file__).parents[2] / "include"
NVCC = os.environ.get("MATMUX_NVCC", "nvcc")

ARITHMETIC, BITWISE = ("add", "min", "max"), ("and", "or", "xor")
NAMES = {"f16": "F16", "bf16": "Bf16", "f32": "float", "f64": "double", "e4m3": "E4m3", "e5m2": "E5m2"}
NAMES |= {"u32": "unsigned", "s32": "int", "u64": "u64", "s64": "i64"}

# What ptxas takes and the PTX ISA documents.
# Types, {width: counts}, ld_reduce's ops, the wider sum, red's ops.
TABLE = [
    (("f16", "bf16"), {1: (2, 4, 8), 2: (1, 2, 4)}, ARITHMETIC, "f32", ("add",)),
    (("e4m3", "e5m2"), {1: (4, 8), 2: (2, 4, 8), 4: (1, 2, 4)}, ARITHMETIC, "f16", ()),
    (("f32",), {1: (1, 2, 4)}, ("add",), None, ("add",)),
    (("f64",), {1: (1,)}, ("add",), None, ("add",)),
    (("u32", "s32", "u64"), {1: (1,)}, ARITHMETIC + BITWISE, None, ARITHMETIC + BITWISE),
    (("s64",), {1: (1,)}, ("min", "max", *BITWISE), None, ("min", "max", *BITWISE)),
]
SCOPES = ("cta", "cluster", "gpu", "sys")
ORDERS = {
    "ld_reduce": [("weak", "none"), *itertools.product(("relaxed", "acquire"), SCOPES)],
    "st": [("weak", "none"), *itertools.product(("relaxed", "release"), SCOPES)],
    "red": list(itertools.product(("relaxed", "release"), SCOPES)),
}


def legal_forms():
    """(instruction, type, count, width, op, the type of the sum)"""
    for types, shapes, loads, wider, reds in TABLE:
        for kind, width in itertools.product(types, shapes):
            for count in shapes[width]:
                yield from (("ld_reduce", kind, count, width, op, kind) for op in loads)
                if wider:
                    yield "ld_reduce", kind, count, width, "add", wider
                yield "st", kind, count, width, None, kind
                yield from (("red", kind, count, width, op, kind) for op in reds)


LEGAL = list(legal_forms())


def statement(form, order=("relaxed", "sys")):
    instruction, kind, count, width, op, total = form
    name = NAMES[kind]
    qualifiers = f"Scope::{order[1]}, Consistency::{order[0]}"
    if op:
        qualifiers = f"Op::{'bit_' * (op in BITWISE)}{op}, {qualifiers}"
    if instruction == "ld_reduce":
        return f"keep(ld_reduce<{name}, {count}, {width}, {qualifiers}, {NAMES[total]}>(({name}*)p));"
    return f"{instruction}<{qualifiers}>(({name}*)p, given<Vec<{count}, Vec<{width}, {name}>>>());"


def spelling(form, order):
    instruction, kind, count, width, op, total = form
    parts = ["multimem", instruction, order[0], order[1] != "none" and order[1], "global", op]
    parts += [total != kind and f"acc::{total}", count > 1 and f"v{count}"]
    parts += [("b" + kind[1:] if op in BITWISE else kind) + (f"x{width}" if width > 1 else "")]
    return ".".join(filter(None, parts))


PRELUDE = """#include "matmux/device/comm/multimem.cuh"
using namespace matmux; using namespace matmux::multimem; __device__ __align__(64) char place[64];
template <class T> __device__ void keep(const T& value) { *(T*)place = value; }
template <class T> __device__ T given() { return *(T*)place; } __global__ void forms(void* p) {
"""


@pytest.fixture
def compiled(tmp_path):
    def run(statements, target, *flags):
        source = tmp_path / "forms.cu"
        source.write_text(PRELUDE + "\n".join(statements) + "\n}\n")
        command = [NVCC, "-std=c++20", f"-I{INCLUDE}", f"-arch={target}", "-cubin", "--keep", *flags, source]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    return run


@pytest.fixture
def assembled(compiled, tmp_path):
    def run(statements, target):
        done = compiled(statements, target)
        assert done.returncode == 0, done.stderr
        return (tmp_path / "forms.ptx").read_text()

    return run


@pytest.fixture
def rules_broken(compiled):
    """The messages of the assertions that each statement fails."""

    def run(statements, target="sm_100a"):
        errors = compiled(statements, target, "-Xcudafe", "--error_limit=10000").stderr
        pattern = r'static assertion failed with "multimem: ([^"]*)".*?at line (\d+) of \S*forms\.cu'
        rules = [[] for _ in statements]
        for rule, line in re.findall(pattern, errors, re.DOTALL):
            rules[int(line) - PRELUDE.count("\n") - 1].append(rule)
        return rules

    return run


def instructions(ptx):
    return re.findall(r"multimem\.\S+", ptx)


@pytest.mark.parametrize("target", ["sm_90", "sm_100a"])
def test_every_legal_form_assembles_to_its_instruction(assembled, target):
    forms = [form for form in LEGAL if target == "sm_100a" or form[1] not in ("e4m3", "e5m2")]
    # The orders take turns, and f32 has them all.
    cases = [(form, ORDERS[form[0]][i % len(ORDERS[form[0]])]) for i, form in enumerate(forms)]
    cases += [(form, order) for form in forms if form[1:3] == ("f32", 4) for order in ORDERS[form[0]]]
    ptx = assembled([statement(*case) for case in cases], target)
    assert instructions(ptx) == [spelling(*case) for case in cases]


def test_automatic_packing_fills_words_and_sums_as_widely_as_it_can(assembled):
    loads = {
        ("Bf16", 8, "add"): "add.acc::f32.v4.bf16x2",
        ("F16", 2, "add"): "add.acc::f32.f16x2",
        ("F16", 4, "max"): "max.v2.f16x2",
        ("E4m3", 4, "add"): "add.acc::f16.e4m3x4",
        ("E5m2", 16, "add"): "add.acc::f16.v4.e5m2x4",
        ("float", 4, "add"): "add.v4.f32",
        ("double", 1, "add"): "add.f64",
    }
    order = "Scope::gpu, Consistency::relaxed"
    statements = [
        f"keep(ld_reduce<{name}, {size}, Op::{op}, {order}>(({name}*)p));" for name, size, op in loads
    ]
    statements += [
        f"keep(ld_reduce<Bf16, 2, 2, Op::add, {order}>((Bf16*)p));",
        f"st<{order}>((E4m3*)p, given<Vec<8, E4m3>>());",
        f"red<Op::add, {order}>((Bf16*)p, given<Vec<4, Bf16>>());",
    ]
    assert instructions(assembled(statements, "sm_100f")) == [
        *(f"multimem.ld_reduce.relaxed.gpu.global.{rest}" for rest in loads.values()),
        "multimem.ld_reduce.relaxed.gpu.global.add.acc::f32.v2.bf16x2",
        "multimem.st.relaxed.gpu.global.v2.e4m3x4",
        "multimem.red.relaxed.gpu.global.add.v2.bf16x2",
    ]


def test_values_keep_their_order_between_registers_and_words(assembled):
    forms = [("ld_reduce", "e4m3", 8, 1, "max", "e4m3"), ("st", "f16", 4, 1, None, "f16"), LEGAL[-1]]
    ptx = assembled(map(statement, forms), "sm_100a")
    assert "{e0,e1,e2,e3,e4,e5,e6,e7}, [at]; mov.b32 w0, {e0,e1,e2,e3}; mov.b32 w1, {e4,e5,e6,e7};" in ptx
    assert re.search(r"mov.b32 {e0,e1}, w0; mov.b32 {e2,e3}, w1; multimem\S+ \[at\], {e0,e1,e2,e3};", ptx)
    assert re.search(r"mov.b64 e0, {w0,w1}; multimem\S+ \[at\], e0;", ptx)


def test_whatever_differs_from_a_legal_form_in_one_respect_is_refused(rules_broken):
    choices = {2: (1, 2, 4, 8, 16), 3: (1, 2, 4), 4: ARITHMETIC + BITWISE, 5: ("f16", "f32", "f64")}
    widest = {form[:2] + form[4:]: form for form in LEGAL}.values()
    neighbours = [
        (*form[:place], other, *form[place + 1 :])
        for form in widest
        for place in {"ld_reduce": (2, 3, 4, 5), "st": (2, 3), "red": (4,)}[form[0]]
        for other in choices[place]
        if place > 3 or form[4] in (None, "add")
    ]
    neighbours += [("red", kind, 1, 4, "add", kind) for kind in ("e4m3", "e5m2")]
    cases = [(form, ("relaxed", "sys")) for form in dict.fromkeys(neighbours) if form not in LEGAL]
    orders = list(itertools.product(("weak", "relaxed", "acquire", "release"), ("none", "gpu")))
    for form in (form for form in LEGAL if form[1] == "f64"):
        cases += [(form, order) for order in orders if order not in ORDERS[form[0]]]
    rules = rules_broken([statement(*case) for case in cases])
    assert len(cases) > 250
    assert [case for case, broken in zip(cases, rules, strict=True) if not broken] == []


def test_a_refusal_states_its_own_rule_alone(rules_broken):
    refusals = {
        statement(("ld_reduce", "f32", 8, 1, "add", "f32")): "total 32, 64 or 128 bits",
        statement(("ld_reduce", "f32", 1, 2, "add", "f32")): "the width must be 1",
        statement(("ld_reduce", "f64", 2, 1, "add", "f64")): "the count must be 1",
        statement(("ld_reduce", "f32", 1, 1, "max", "f32")): "min and max take integers",
        statement(("ld_reduce", "f16", 1, 2, "max", "f32")): "only add accumulates",
        statement(("ld_reduce", "s64", 1, 1, "add", "s64")): "no signed 64-bit",
        statement(("red", "f32", 1, 1, "xor", "f32")): "only integers",
        statement(("red", "f32", 1, 1, "add", "f32"), ("weak", "none")): "red must be relaxed or release",
        statement(("st", "f32", 1, 1, None, "f32"), ("weak", "sys")): "weak takes Scope::none",
        statement(("st", "e4m3", 1, 4, None, "e4m3")): "FP8 needs a Blackwell target",
        "ld_reduce<Bf16, 1, Op::add, Scope::sys, Consistency::relaxed>((Bf16*)p);": "must total 32, 64",
        "ld_reduce<Int8, 4, 1, Op::add, Scope::sys, Consistency::relaxed>((Int8*)p);": "the type must be",
    }
    for part, rules in zip(refusals.values(), rules_broken(list(refusals), "sm_90a"), strict=True):
        assert [part in rule for rule in rules] == [True], (part, rules)
    assert rules_broken([statement(LEGAL[0])], "sm_89") == [["the target must be sm_90 or later"]]


def test_fp8_is_refused_by_name_where_ptxas_would_refuse_it(assembled, rules_broken):
    store = [statement(("st", "e4m3", 1, 4, None, "e4m3"))]
    assert "but not sm_120f" in rules_broken(store, "sm_120f")[0][0]
    for target in ("sm_110f", "sm_120a"):
        assert len(instructions(assembled(store, target))) == 1
