"""Runs a library on the CPU: its own host code, and its PTX in an interpreter.

    program.h    the table of instructions; an opcode that is not in it is an error
    machine.h    warps, CTAs, clusters and the grid
    grid.cpp     the scheduler, which completes asynchronous work as late as it may
    runtime.cpp  the CUDA runtime that the host code calls

The other files each define a group of instructions.
"""

import ctypes
import functools
import subprocess

import pytest

from nvfp4_cutlass.runtime.device import named_gpu

from .. import builds, ptx

# Contraction would round a product and a sum once where the PTX rounds twice.
_FLAGS = (
    "-Xcompiler=-fPIC,-fvisibility=hidden,-march=native,-fno-strict-aliasing,-ffp-contract=off,"
    "-fno-trapping-math,-fno-math-errno"
)


class _Settings(ctypes.Structure):
    """The twin of `Settings` in machine.h."""

    _fields_ = (
        ("program", ctypes.c_void_p),
        ("allocations", ctypes.POINTER(ctypes.c_uint64)),
        ("allocation_count", ctypes.c_int32),
        ("sm_count", ctypes.c_int32),
        ("shared_bytes_per_cta", ctypes.c_int32),
        ("runs_kernels", ctypes.c_int32),
    )


@functools.cache
def interpreter():
    """Returns the interpreter's object files, which are built for this CPU and this g++."""
    macros = ["g++", "-march=native", "-dM", "-E", "-x", "c++", "/dev/null"]
    host = subprocess.run(macros, capture_output=True, text=True, check=True).stdout
    return {
        f"{source.stem}.o": builds.compiled(source, ".o", "-c", _FLAGS, depends_on=host)
        for source in sorted((builds.SOURCES / "cpu").glob("*.cpp"))
    }


class Library:
    """One of the product's libraries. A test may pass `edit` to plant an error in its PTX."""

    def __init__(self, spec, edit=lambda text: text):
        host_object, text = builds.host_object_and_ptx(spec)
        inputs, name = {"host.o": host_object, **interpreter()}, f"{spec.label}-cpu.so"
        link = ["g++", "-shared", *inputs, "-Wl,-z,defs", "-o", name]
        self._name, self._c = spec.label, ctypes.CDLL(str(builds.built(name, inputs, link)))
        self._c.emulator_read_program.restype = ctypes.c_void_p
        self._c.emulator_fault.restype = self._c.nvfp4_launch.restype = ctypes.c_char_p
        self._ptx = edit(text)
        program = "".join(map(_serialized, ptx.kernels_in(self._ptx)))
        self._program = self._c.emulator_read_program(program.encode())
        self._shared_bytes = named_gpu(spec.target).shared_memory
        if not self._program:
            self._fail_on_a_fault()

    def launch(self, packed, sm_count, tensors, runs_kernels=True):
        """Calls the entry point. Its kernels may touch the storage of `tensors`, and no other."""
        storages = [tensor.untyped_storage() for tensor in tensors if tensor is not None]
        ranges = [number for each in storages for number in (each.data_ptr(), each.nbytes())]
        allocations = (ctypes.c_uint64 * len(ranges))(*ranges)
        settings = _Settings(
            self._program, allocations, len(storages), sm_count, self._shared_bytes, runs_kernels
        )
        self._c.emulator_prepare(ctypes.byref(settings))
        failure = self._c.nvfp4_launch(packed)
        self._fail_on_a_fault()
        return failure

    def _fail_on_a_fault(self):
        # The first-use check would catch an ordinary exception, and go on to another kernel.
        if fault := self._c.emulator_fault():
            path = builds.built("kernel.ptx", {"kernel.ptx": self._ptx})
            pytest.fail(f"{self._name}: {fault.decode()}\nThe PTX is {path}")


load = functools.cache(Library)


def _serialized(kernel):
    """Returns a kernel as program.cpp reads it, where each list starts with its length."""
    slots, slot_count = ptx.number_registers(kernel)

    def listed(items):
        return f"{len(items)} {' '.join(items)}"

    def presets(are_constants):
        return [
            f"{slot} {register.base} {register.offset}"
            for register, slot in slots.items()
            if isinstance(register, ptx.Preset)
            and (register.base in ("zero", "parameters")) == are_constants
        ]

    def instruction(each):
        guard = -1 if each.guard is None else slots[each.guard]
        operands = [f"{slots[r]} {kernel.labels.get(r, offset)}" for r, offset in each.operands]
        return f"{each.line} {each.opcode} {guard} {each.is_negated:d} {listed(operands)}"

    sizes = f"{kernel.most_threads} {slot_count} {kernel.shared.size} {kernel.local.size}"
    lists = [
        [f"{offset} {size}" for offset, size in kernel.parameters],
        presets(True),
        presets(False),
        [instruction(each) for each in kernel.code],
    ]
    return f"{kernel.name} {sizes} {' '.join(map(listed, lists))}\n"
