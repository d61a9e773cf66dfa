"""A kernel that only reads memory, which the benchmark times as a lower bound."""

from ctypes import c_int64, c_void_p

from ...runtime.kernel import Kernel, Queue, Struct


class ReadArgs(Struct):
    cpp_name = "read_only::Args"
    _fields_ = (("data", c_void_p), ("vectors", c_int64), ("sink", c_void_p), ("queue", Queue))


READ_ONLY = Kernel("read_only", "elementwise/read_only.cuh", "read_only::run", ReadArgs)
