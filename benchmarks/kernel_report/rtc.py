"""Compiles with NVRTC or hiprtc, and disassembles the result. It needs no driver and no CuPy."""

import ctypes
import functools
import json
import struct
import subprocess
import tempfile
from pathlib import Path

from opdock.backend import DiskCache

from . import tools
from .gpus import Gpu
from .ledger import RtcProgram
from .resources import REPORT_OPTIONS, Compiled, CompileError, Resources

_CACHE = DiskCache("kernel_report")
_SECTION = struct.Struct("<IIQQQQ")
"""The start of an ELF section's header: its name, type, flags, address, offset and size."""
_EXECUTABLE = 4
_WORD = 4


def compiled(program: RtcProgram, gpu: Gpu) -> Compiled:
    cuda, options = gpu.backend == "cuda", (*program.options, REPORT_OPTIONS[gpu.backend])
    compiler = (tools.nvrtc() if cuda else tools.rocm("hiprtc")).resolve()
    key = repr((compiler, compiler.stat().st_mtime_ns, options, program.source))
    if entry := _CACHE.load(key):
        log, code = json.loads(entry)
    else:
        log, image = _compile(compiler, cuda, program.source, options)
        _CACHE.store(key, json.dumps([log, code := image.hex()]).encode())
    image = bytes.fromhex(code)
    try:
        assembly = _sass(image) if cuda else _amdgcn(image, gpu.architecture)
    except tools.MissingToolError as error:
        return Compiled(Resources.from_log(log), "", str(error))
    return Compiled(Resources.from_log(log), assembly)


@functools.cache
def _load(path: Path) -> ctypes.CDLL:
    try:
        for builtins in path.parent.glob("lib*rtc-builtins.so.*"):  # It opens these by name.
            ctypes.CDLL(str(builtins))
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise tools.MissingToolError(f"{path} does not load: {error}") from None


def _compile(path: Path, cuda: bool, source: str, options: tuple[str, ...]) -> tuple[str, bytes]:
    """The compiler's log, and the code."""
    library, prefix, program = _load(path), "nvrtc" if cuda else "hiprtc", ctypes.c_void_p()

    def fetch(what: str) -> bytes:
        size = ctypes.c_size_t()
        library[f"{prefix}Get{what}Size"](program, ctypes.byref(size))
        library[f"{prefix}Get{what}"](program, data := ctypes.create_string_buffer(size.value + 1))
        return data.raw[: size.value]

    create = library[f"{prefix}CreateProgram"]
    create(ctypes.byref(program), source.encode(), b"kernel.cu", 0, None, None)
    try:
        flags = (ctypes.c_char_p * len(options))(*map(str.encode, options))
        failed = library[f"{prefix}CompileProgram"](program, len(flags), flags)
        log = fetch("ProgramLog").rstrip(b"\0").decode(errors="replace")
        if failed:
            raise CompileError(log)
        return log, fetch("CUBIN" if cuda else "Code")
    finally:
        library[f"{prefix}DestroyProgram"](ctypes.byref(program))


def _sass(cubin: bytes) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [str(tools.nvdisasm()), "--print-code", file.name]
        done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise CompileError(done.stderr)
    return done.stdout


def _amdgcn(code_object: bytes, architecture: str) -> str:
    """By comgr, which hiprtc is built on. Each branch's target gets a label, as in RADV's text."""
    comgr, text, u64 = _load(tools.rocm("amd_comgr")), _text_section(code_object), ctypes.c_uint64
    lines: dict[int, str] = {}

    def read(start: int, target: int, size: int, _: object) -> int:
        ctypes.memmove(target, part := text[start : start + size], len(part))
        return len(part)

    def note(line: bytes, _: object) -> None:
        lines[address] = line.decode().strip()

    callbacks = (
        ctypes.CFUNCTYPE(u64, u64, ctypes.c_void_p, u64, ctypes.c_void_p)(read),
        ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_void_p)(note),
        ctypes.CFUNCTYPE(None, u64, ctypes.c_void_p)(lambda *_: None),
    )
    info, size, address = u64(), u64(), 0
    isa = f"amdgcn-amd-amdhsa--{architecture}".encode()
    if comgr.amd_comgr_create_disassembly_info(isa, *callbacks, ctypes.byref(info)):
        raise CompileError(f"comgr cannot disassemble {architecture}")
    while address < len(text):
        failed = comgr.amd_comgr_disassemble_instruction(
            info, u64(address), None, ctypes.byref(size)
        )
        address += _WORD if failed else size.value
    comgr.amd_comgr_destroy_disassembly_info(info)

    labels = set()
    for at, line in lines.items():
        if line.startswith(("s_branch", "s_cbranch")):
            (words,) = struct.unpack_from("<h", text, at)  # From the next instruction.
            labels.add(target := at + _WORD * (1 + words))
            lines[at] = f"{line.split()[0]} BB{target}"
    return "".join(f"BB{at}:\n" * (at in labels) + f"\t{line}\n" for at, line in lines.items())


def _text_section(elf: bytes) -> bytes:
    (start,), (stride, count) = (
        struct.unpack_from("<Q", elf, 40),
        struct.unpack_from("<HH", elf, 58),
    )
    headers = (_SECTION.unpack_from(elf, start + at * stride) for at in range(count))
    return next(elf[at : at + size] for _, _, flags, _, at, size in headers if flags & _EXECUTABLE)
