"""Compiling a kernel for a GPU. It needs no GPU, and no CUDA toolkit."""

from typing import Any, Literal

from cuda.bindings import nvrtc

from engine_plugin.jit._sources import sources

# IEEE division and square root, and subnormals, are the defaults. Contraction is not.
OPTIONS = ("--std=c++17", "--fmad=false")

_OLDEST_VERSION = "12.8"
# The architectures that the oldest version does not know, and the first version that does.
_FIRST_VERSIONS = {103: "12.9", 110: "13.0", 121: "12.9"}


def version() -> tuple[int, int]:
    major, minor = _check(nvrtc.nvrtcVersion())
    return major, minor


def require_support(arch: int) -> None:
    """NVRTC's own error says only that the value of an option is invalid."""
    (known,) = _check(nvrtc.nvrtcGetSupportedArchs())
    if arch not in known:
        installed = "{}.{}".format(*version())
        first = _FIRST_VERSIONS.get(arch, _OLDEST_VERSION if arch <= 120 else None)
        needed = f"NVRTC {first} or later" if first else "a newer NVRTC"
        raise RuntimeError(f"this GPU is sm_{arch}, which needs {needed}, and NVRTC {installed} is installed")


def options_for(arch: int) -> list[bytes]:
    # Blackwell's FP4 conversion exists only in the targets that are tied to one chip.
    target = f"--gpu-architecture=sm_{arch}{'a' if arch >= 100 else ''}"
    return [option.encode() for option in (target, *OPTIONS)]


def compile_kernel(code: str, arch: int, output: Literal["CUBIN", "PTX"] = "CUBIN") -> bytes:
    options = options_for(arch)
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
