"""Assembles Blackwell's PTX for Hopper, with calls into the model in the place of tcgen05's instructions.

It works on the PTX, and not on the C++, so that the kernel's own instruction text is what gets tested. TMA,
barriers, clusters and dependent launch stay as they are.
"""

import argparse
import hashlib
import re
import subprocess
import tempfile
from pathlib import Path

CORE_THREADS = 128
LANE_BYTES = 4 * 128
KIND_SIZES = {"f8f6f4": 1, "f16": 2, "tf32": 4}

GROUP = r"\.cta_group::([12])"
VALUE = r"\s*([%\w]+)\s*"
ADDRESS = r"\s*\[([%\w]+)\]\s*"


def call(name, *operands, result=None):
    returns = f"({result}), " if result else ""
    return f"call {returns}model_{name}, ({', '.join(['%model', *map(str, operands)])});"


def mma(blocks, kind, sums, rows, cols, instruction, adds):
    operands = blocks, KIND_SIZES[kind], sums, rows, cols, instruction, "%model_word"
    return f"selp.u32 %model_word, 1, 0, {adds}; {call('mma', *operands)}"


def multicast(blocks, barrier, mask):
    return f"cvt.u32.u16 %model_word, {mask}; {call('commit', blocks, barrier, '%model_word')}"


def load(count, registers, address):
    reads = (
        f"ld.volatile.b32 {register}, [%model_cell+{LANE_BYTES * col}];"
        for col, register in enumerate(registers.split(","))
    )
    return " ".join([call("ld", address, count, result="%model_cell"), *reads])


COMMIT = rf"commit{GROUP}\.mbarrier::arrive::one\.shared::cluster"
REPLACED = {
    rf"alloc{GROUP}\.sync\.aligned\.shared::cta\.b32{ADDRESS},{VALUE}": lambda *o: call("alloc", *o),
    rf"relinquish_alloc_permit{GROUP}\.sync\.aligned": lambda *o: call("relinquish_alloc_permit", *o),
    rf"dealloc{GROUP}\.sync\.aligned\.b32{VALUE},{VALUE}": lambda *o: call("dealloc", *o),
    r"fence::(\w+)": lambda which: call(f"fence_{which}"),
    rf"mma{GROUP}\.kind::(\w+){ADDRESS},{VALUE},{VALUE},{VALUE},{VALUE}": mma,
    rf"{COMMIT}\.b64{ADDRESS}": lambda *o: call("commit", *o, 1),
    rf"{COMMIT}\.multicast::cluster\.b64{ADDRESS},{VALUE}": multicast,
    rf"ld\.sync\.aligned\.32x32b\.x(\d+)\.b32\s*\{{([^}}]*)\}}\s*,{ADDRESS}": load,
    r"wait::ld\.sync\.aligned": lambda: call("wait_ld"),
}
PRECEDED = {
    rf"mbarrier\.try_wait\.parity\S*{VALUE},{ADDRESS},{VALUE};": "before_wait",
    r"mbarrier\.arrive\.": "before_arrive",
    r"barrier\.cluster\.arrive": "before_cluster_barrier",
    r"\bret;": "before_exit",
}


def onto_the_model(kernel):
    """Takes the text of one entry, from its name on."""
    threads = int(re.search(r"\.maxntid (\d+)", kernel)[1])
    kernel = kernel.replace(f".maxntid {threads}", f".maxntid {threads + CORE_THREADS}")
    kernel = kernel.replace(")", ", .param .u64 model_pool)", 1)
    kernel = re.sub(r"\bbar\.sync\s+0;", f"bar.sync 0, {threads};", kernel)
    # The model's delays part the threads of a warp.
    kernel = re.sub(r"\bbar\.sync\b", "barrier.sync", kernel)
    kernel = re.sub(r"(barrier\.cluster\.[\w.]+)\.aligned", r"\1", kernel)
    for pattern, name in PRECEDED.items():
        kernel = re.sub(
            pattern, lambda found, name=name: f"{call(name, *found.groups()[1:])} {found[0]}", kernel
        )
    for pattern, replace in REPLACED.items():
        kernel = re.sub(
            rf"tcgen05\.{pattern};", lambda found, replace=replace: replace(*found.groups()), kernel
        )
    start = f"""{{
        .reg .b64 %model, %model_cell;
        .reg .b32 %model_word;
        ld.param.u64 %model, [model_pool];
        {call("enter", threads, result="%model")}"""
    return kernel.replace("{", start, 1)


def for_hopper(ptx, model):
    """An instruction that the model lacks stays, and ptxas then names it."""
    head, body = re.sub(r"\.target sm_\w+", ".target sm_90a", ptx).split(".address_size 64", 1)
    if "tcgen05" in body:
        parts = re.split(r"(?=\.entry )", body)
        functions = model.split(".address_size 64", 1)[1].replace("dynamic_shared", "dynamic_SHARED")
        body = functions + "".join(onto_the_model(part) if "tcgen05" in part else part for part in parts)
    return f"{head}.address_size 64{body}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ptxas", required=True)
    parser.add_argument("--model", type=Path, required=True, help="the PTX of instructions.cu")
    parser.add_argument("--cache", type=Path, required=True)
    parser.add_argument("-I", help="ignored")
    parser.add_argument("-o", type=Path, required=True)
    parser.add_argument("ptx", type=Path)
    arguments = parser.parse_args()

    text = for_hopper(arguments.ptx.read_text(), arguments.model.read_text())
    saved = arguments.cache / f"{hashlib.sha256(text.encode()).hexdigest()}.cubin"
    if not saved.exists():
        with tempfile.TemporaryDirectory(dir=arguments.cache) as directory:
            source, binary = Path(directory, "kernel.ptx"), Path(directory, "kernel.cubin")
            source.write_text(text)
            subprocess.run([arguments.ptxas, "-arch=sm_90a", source, "-o", binary], check=True)
            binary.replace(saved)
    arguments.o.write_bytes(saved.read_bytes())


if __name__ == "__main__":
    main()
