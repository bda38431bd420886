"""Compiling with a chosen release of NVRTC, and reading the machine code that it gives."""

import ctypes
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from functools import cache
from pathlib import Path
from typing import NamedTuple

import pytest
from cuda.pathfinder import load_nvidia_dynamic_lib

from engine_plugin.jit import _nvrtc
from engine_plugin.jit._sources import sources

RELEASES = ("12.8", "13.0", "newest")


class Instruction(NamedTuple):
    opcode: str
    is_conditional: bool  # it has a predicate, or a conditional branch just before it can skip it
    line: int  # in ptx.cuh; 0 if it comes from elsewhere


def _missing(what):
    message = f"{what} is not installed; `make test` installs it"
    pytest.fail(message) if os.environ.get("CI") else pytest.skip(message)


@cache
def library_of(release):
    # The environment's own is loaded first, since the bindings would take any that is already there.
    newest = load_nvidia_dynamic_lib("nvrtc").abs_path
    if release == "newest":
        return ctypes.CDLL(newest)
    folder = Path(sys.prefix, "nvrtc", release)
    if not folder.is_dir():
        _missing(f"NVRTC {release}")
    (builtins,), (library,) = (
        list(folder.rglob(name)) for name in ("libnvrtc-builtins.so.*", "libnvrtc.so.*")
    )
    ctypes.CDLL(builtins)  # NVRTC looks for it by name.
    return ctypes.CDLL(library)


def supported_archs(release):
    library, count = library_of(release), ctypes.c_int()
    library.nvrtcGetNumSupportedArchs(ctypes.byref(count))
    archs = (ctypes.c_int * count.value)()
    library.nvrtcGetSupportedArchs(archs)
    return list(archs)


def compile_with(release, code, arch, headers=None):
    """The cubin, with line numbers. `headers` replace those of csrc/."""
    library, files = library_of(release), sources() | (headers or {})
    program, size = ctypes.c_void_p(), ctypes.c_size_t()

    def strings(values):
        return (ctypes.c_char_p * len(values))(*values)

    def fetch(what):
        getattr(library, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        content = ctypes.create_string_buffer(size.value)
        getattr(library, f"nvrtcGet{what}")(program, content)
        return content.raw

    contents, names = strings(list(files.values())), strings([name.encode() for name in files])
    assert not library.nvrtcCreateProgram(
        ctypes.byref(program), code.encode(), b"t.cu", len(files), contents, names
    )
    try:
        options = [*_nvrtc.options_for(arch), b"--generate-line-info"]
        assert not library.nvrtcCompileProgram(program, len(options), strings(options)), fetch("ProgramLog")
        return fetch("CUBIN")
    finally:
        library.nvrtcDestroyProgram(ctypes.byref(program))


def disassemble(cubin):
    """Each kernel's instructions, by its name."""
    folders = [str(Path(sysconfig.get_path("purelib"), "nvidia", "cu13", "bin")), os.environ["PATH"]]
    nvdisasm = shutil.which("nvdisasm", path=os.pathsep.join(folders)) or _missing("nvdisasm")
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        text = subprocess.run(
            [nvdisasm, "-c", "-g", file.name], capture_output=True, text=True, check=True
        ).stdout
    kernels, line, is_behind_branch = {}, 0, False
    for row in text.splitlines():
        if found := re.match(r"\.text\.(\w+):", row):
            kernel = kernels[found[1]] = []
        if row.startswith("."):  # a label, where other paths join
            is_behind_branch = False
        elif found := re.search(r'//## File "([^"]*)", line (\d+)', row):
            line = int(found[2]) if found[1].endswith("ptx.cuh") else 0
        elif found := re.match(r"\s*/\*[0-9a-f]+\*/\s+(@!?U?P\d\s+)?([\w.]+)(.*)", row):
            predicate, opcode, operands = found.groups()
            kernel.append(Instruction(opcode, bool(predicate) or is_behind_branch, line))
            if opcode.startswith(("BRA", "EXIT")):
                is_behind_branch = bool(predicate or re.search(r"\bU?P\d", operands))
    return kernels
