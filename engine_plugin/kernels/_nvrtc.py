"""Compiling a kernel for a GPU. It needs no GPU, and no CUDA toolkit."""

from typing import Any, Literal

from cuda.bindings import nvrtc

from engine_plugin.kernels._sources import sources

# IEEE division and square root, and subnormals, are the defaults. Contraction is not.
OPTIONS = ("--std=c++17", "--fmad=false")


def version() -> tuple[int, int]:
    major, minor = _check(nvrtc.nvrtcVersion())
    return major, minor


def compile_kernel(code: str, arch: int, output: Literal["CUBIN", "PTX"] = "CUBIN") -> bytes:
    # Blackwell's FP4 conversion exists only in the targets that are tied to one chip.
    target = f"--gpu-architecture=sm_{arch}{'a' if arch >= 100 else ''}"
    options = [option.encode() for option in (target, *OPTIONS)]
    names = [name.encode() for name in sources()]
    (program,) = _check(
        nvrtc.nvrtcCreateProgram(code.encode(), b"tpfuse.cu", len(names), list(sources().values()), names)
    )
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if status != 0:
            log = _fetch(program, "ProgramLog").rstrip(b"\0").decode()
            raise RuntimeError(f"NVRTC failed with {status.name}:\n{log}")
        return _fetch(program, output)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _fetch(program: Any, what: str) -> bytes:
    (size,) = _check(getattr(nvrtc, f"nvrtcGet{what}Size")(program))
    content = bytearray(size)
    _check(getattr(nvrtc, f"nvrtcGet{what}")(program, content))
    return bytes(content)


def _check(result: tuple[Any, ...]) -> tuple[Any, ...]:
    if result[0] != 0:
        raise RuntimeError(f"NVRTC failed with {result[0].name}")
    return result[1:]
