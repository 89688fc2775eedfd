"""Stands in for mcc: compiles a kernel file for the host, with the emulator's headers.

Like a GPU's compiler, it also records the variables of each kernel, so that the runtime can count
and poison its shared memory.
"""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

HOST_FLAGS = [
    "-D__MUSACC__=",
    "-D__MUSA__=1",
    f"-I{Path(__file__).parents[1] / 'include'}",
    "-Wno-attributes",
    # A card faults on a misaligned access, where this processor would not.
    "-fsanitize=alignment",
    "-fsanitize-undefined-trap-on-error",
    # Gives each variable a section that bears its name.
    "-fdata-sections",
]
KNOWN_FLAG = r"-[cDIOWgfM].*|-std=c\+\+1[147]|--offload-arch=mp_\d\d"


def check(flags, source):
    if Path(source).suffix != ".mu":
        sys.exit(f"mcc: {source} is not a .mu file")
    if sum(flag.startswith("-std=") for flag in flags) > 1:
        sys.exit("mcc: more than one -std")
    for flag in flags:
        if not re.fullmatch(KNOWN_FLAG, flag) or flag.startswith(("-ccbin", "-gencode")):
            sys.exit(f"mcc: unknown argument {flag}")


def variable_table(assembly):
    """Rows of emulator::KernelVariable, for each function and each variable that it can reach."""
    zeroed = set(re.findall(r"\.section\s+\.bss\.(_Z\w+)", assembly))
    sizes = dict(re.findall(r"\.size\s+(\w+), (\d+)", assembly))
    functions = re.findall(r"\.type\s+([\w.]+), ?@function(.*?)\.size\s+\1,", assembly, re.DOTALL)
    mentions = {name: set(re.findall(r"\b_Z[\w.]+", body)) for name, body in functions}
    rows = ['.section kernel_variables,"aw"', ".balign 8", ".quad 0, 0, 0, 0"]
    for function in mentions:
        reached, frontier = set(), {function}
        while frontier:
            reached |= frontier
            frontier = {name for each in frontier for name in mentions.get(each, ())} - reached
        # __shared__ variables are the static ones inside functions, whose names start with _ZZ.
        rows += [
            f".quad {function}, {name}, {sizes[name]}, {int(name.startswith('_ZZ'))}"
            for name in sorted(reached & zeroed)
            if "." not in function
        ]
    return "\n".join(["", *rows, ""])


def main(*flags_and_files):
    *flags, source, dash_o, output = flags_and_files
    if dash_o != "-o":
        sys.exit("usage: mcc FLAGS SOURCE -o OBJECT")
    check(flags, source)
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    flags = [flag for flag in flags if flag != "-c" and not flag.startswith("--offload-arch")]
    assembly = Path(output).with_suffix(".s")
    command = [*compiler, *flags, *HOST_FLAGS, "-S", "-x", "c++", source, "-o", assembly]
    if status := subprocess.call(command):
        return status
    text = assembly.read_text()
    assembly.write_text(text + variable_table(text))
    return subprocess.call([*compiler, "-c", assembly, "-o", output])


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
