"""oneDNN as a contender, through its C interface, on torch's tensors and OpenMP threads.

Primitives are made beforehand. Outputs are allocated in each step, as every contender's are.
"""

import ctypes
from collections.abc import Callable
from ctypes import byref, c_float, c_int64, c_size_t, c_void_p
from enum import IntEnum

import torch
from torch import Tensor

from .timing import Step
from .workloads import EPSILON, LRN_ALPHA, LRN_BETA, LRN_SIZE, Operands, groups_of

# From dnnl_types.h and dnnl_common_types.h.
_DTYPES = {torch.float16: 1, torch.bfloat16: 2, torch.float32: 3}
_CPU, _IN_ORDER, _UNIMPLEMENTED = 1, 1, 3
_FORWARD_TRAINING, _BACKWARD, _ACROSS_CHANNELS = 64, 128, 0xAFF
_SCALE_AND_SHIFT, _FUSE_NORM_RELU = 0x6, 0x8
_RELU, _SWISH = 0x20, 0x2C
_QUERY_ARGUMENT = 255


class _Role(IntEnum):
    SRC = 1
    DST = 17
    MEAN = 49
    VARIANCE = 50
    SCALE = 51
    SHIFT = 52
    WORKSPACE = 64
    DIFF_SRC = 129
    DIFF_DST = 145
    DIFF_SCALE = 255
    DIFF_SHIFT = 256


class _Argument(ctypes.Structure):
    _fields_ = (("role", ctypes.c_int), ("memory", c_void_p))


def _vectors(operands: Operands) -> dict[_Role, Tensor]:
    """With room for the statistics of any norm."""
    vectors = {_Role.SCALE: operands.scale, _Role.SHIFT: operands.offset}
    for role in (_Role.MEAN, _Role.VARIANCE, _Role.DIFF_SCALE, _Role.DIFF_SHIFT):
        vectors[role] = torch.empty(operands.x.shape[:2])
    return vectors


class OneDnnPeer:
    def __init__(self) -> None:
        """Raises OSError where the loader does not find oneDNN 3."""
        self._library = ctypes.CDLL("libdnnl.so.3")
        self._library.dnnl_version.restype = ctypes.POINTER(ctypes.c_int)
        self._library.dnnl_primitive_desc_query_md.restype = c_void_p
        self._library.dnnl_memory_desc_get_size.restype = c_size_t
        self.version = "{}.{}".format(*self._library.dnnl_version()[:2])
        self._engine = self._create("engine_create", _CPU, c_size_t(0))
        self._stream = self._create("stream_create", self._engine, _IN_ORDER)

    def step(self, work: str, operands: Operands) -> Step | None:
        """A step that returns y and dx, or None where oneDNN has no kernel on this processor."""
        try:
            if work.startswith(("gn", "in")):
                return self._group_norm(operands, work)
            return self._lrn(operands) if work == "lrn" else self._batch_norm(operands, work)
        except NotImplementedError:
            return None

    def _lrn(self, operands: Operands) -> Step:
        data = self._describe(operands.x)
        settings = (c_int64(LRN_SIZE), c_float(LRN_ALPHA), c_float(LRN_BETA), c_float(1))
        forward = self._plan(
            "lrn_forward", _FORWARD_TRAINING, _ACROSS_CHANNELS, data, data, *settings
        )
        backward = self._plan(
            "lrn_backward", _ACROSS_CHANNELS, data, data, data, *settings, forward
        )
        return self._both_ways(forward, backward, operands, {})

    def _batch_norm(self, operands: Operands, work: str) -> Step:
        data = self._describe(operands.x)
        settings = (c_float(EPSILON), _SCALE_AND_SHIFT | _FUSE_NORM_RELU * (work == "bn-relu"))
        forward = self._plan(
            "batch_normalization_forward", _FORWARD_TRAINING, data, data, *settings
        )
        backward = self._plan(
            "batch_normalization_backward", _BACKWARD, data, data, data, *settings, forward
        )
        return self._both_ways(forward, backward, operands, _vectors(operands))

    def _group_norm(self, operands: Operands, work: str) -> Step:
        """Its training has no fused activation, so that is a primitive of its own."""
        x, data = operands.x, self._describe(operands.x)
        settings = (c_int64(groups_of(work, x)), c_float(EPSILON), _SCALE_AND_SHIFT)
        norm = self._plan("group_normalization_forward", _FORWARD_TRAINING, data, data, *settings)
        norm_grad = self._plan(
            "group_normalization_backward", _BACKWARD, data, data, data, *settings, norm
        )
        kind, alpha = (_SWISH, 1.0) if work.endswith("silu") else (_RELU, 0.01)
        numbers = (c_float(alpha), c_float(0))
        activation = self._plan("eltwise_forward", _FORWARD_TRAINING, kind, data, data, *numbers)
        activation_grad = self._plan(
            "eltwise_backward", kind, data, data, data, *numbers, activation
        )
        runs = [self._runner(plan) for plan in (norm, activation, activation_grad, norm_grad)]
        vectors = _vectors(operands)

        def step() -> tuple[Tensor, Tensor]:
            z, y, dz, dx = (torch.empty_like(x) for _ in range(4))
            runs[0](vectors | {_Role.SRC: x, _Role.DST: z})
            runs[1]({_Role.SRC: z, _Role.DST: y})
            runs[2]({_Role.SRC: z, _Role.DIFF_DST: operands.gradient, _Role.DIFF_SRC: dz})
            runs[3](vectors | {_Role.SRC: x, _Role.DIFF_DST: dz, _Role.DIFF_SRC: dx})
            return y, dx

        return step

    def _both_ways(
        self, forward: c_void_p, backward: c_void_p, operands: Operands, more: dict[_Role, Tensor]
    ) -> Step:
        run_forward, run_backward = self._runner(forward), self._runner(backward)
        workspace = self._library.dnnl_memory_desc_get_size(self._layout(forward, _Role.WORKSPACE))

        def step() -> tuple[Tensor, Tensor]:
            tensors = more | {
                _Role.SRC: operands.x,
                _Role.DIFF_DST: operands.gradient,
                _Role.DST: torch.empty_like(operands.x),
                _Role.DIFF_SRC: torch.empty_like(operands.x),
                _Role.WORKSPACE: torch.empty(workspace, dtype=torch.uint8),
            }
            run_forward(tensors)
            run_backward(tensors)
            return tensors[_Role.DST], tensors[_Role.DIFF_SRC]

        return step

    def _runner(self, plan: c_void_p) -> Callable[[dict[_Role, Tensor]], None]:
        primitive = self._create("primitive_create", plan)
        memories = {
            role: self._create("memory_create", layout, self._engine, None)
            for role in _Role
            if self._library.dnnl_memory_desc_get_size(layout := self._layout(plan, role))
        }
        arguments = (_Argument * len(memories))(*(_Argument(*pair) for pair in memories.items()))

        def run(tensors: dict[_Role, Tensor]) -> None:
            for role, memory in memories.items():
                self._call("memory_set_data_handle", memory, c_void_p(tensors[role].data_ptr()))
            self._call("primitive_execute", primitive, self._stream, len(arguments), arguments)

        return run

    def _layout(self, plan: c_void_p, role: _Role) -> c_void_p:
        return c_void_p(self._library.dnnl_primitive_desc_query_md(plan, _QUERY_ARGUMENT, role))

    def _describe(self, x: Tensor) -> c_void_p:
        sizes, strides = ((c_int64 * x.dim())(*values) for values in (x.shape, x.stride()))
        return self._create(
            "memory_desc_create_with_strides", x.dim(), sizes, _DTYPES[x.dtype], strides
        )

    def _plan(self, kind: str, *arguments: object) -> c_void_p:
        return self._create(f"{kind}_primitive_desc_create", self._engine, *arguments, None)

    def _create(self, function: str, *arguments: object) -> c_void_p:
        handle = c_void_p()
        self._call(function, byref(handle), *arguments)
        return handle

    def _call(self, function: str, *arguments: object) -> None:
        if status := getattr(self._library, f"dnnl_{function}")(*arguments):
            error = NotImplementedError if status == _UNIMPLEMENTED else RuntimeError
            raise error(f"dnnl_{function} returned status {status}")
