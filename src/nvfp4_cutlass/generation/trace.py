"""Traces a function of tensors into a graph of operators, in which some sizes are symbols."""

import contextlib
import threading
import traceback
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental import symbolic_shapes
from torch.fx.experimental.proxy_tensor import make_fx
from transformers.integrations import hub_kernels

from .refusals import UnsupportedError
from .rewrites import Rewrites

aten = torch.ops.aten
UNKNOWN = "?"  # This names a size that the function must not depend on.
_LONGEST_FILTER = 8


class Sized(NamedTuple):
    """`axes` names the first few sizes of `tensor`, or has None where one never changes."""

    tensor: torch.Tensor
    axes: tuple[str | None, ...] = ()


def sizes_of(inputs: dict[Hashable, Sized]) -> dict[str, int]:
    pairs = (pair for x in inputs.values() for pair in zip(x.axes, x.tensor.shape, strict=False))
    return {name: size for name, size in pairs if name not in (None, UNKNOWN)}


class Symbols:
    """Has a symbol for each named size. A size of 1 stays 1, unless it is the batch's."""

    def __init__(self, sizes: dict[str, int]) -> None:
        # torch has no public constructor for a fake mode, but a symbolic trace comes with one.
        example = make_fx(lambda x: x, tracing_mode="symbolic")(torch.empty(()))
        self.mode = next(iter(example.graph.nodes)).meta["val"].fake_mode
        self.mode.allow_fallback_kernels = True
        kinds = symbolic_shapes.DimDynamic
        varying = [
            kinds.DYNAMIC if size > 1 or name == "batch" else kinds.STATIC
            for name, size in sizes.items()
        ]
        context: Any = symbolic_shapes.StatelessSymbolicContext(dynamic_sizes=varying)
        carrier = torch.empty(*sizes.values(), device="meta")
        shape = self.mode.from_tensor(carrier, symbolic_context=context).shape
        self._symbols = dict(zip(sizes, shape, strict=True))
        self._names = {s.node.expr: n for n, s in self._symbols.items() if not isinstance(s, int)}

    def stand_in(self, given: Sized) -> torch.Tensor:
        tensor = given.tensor
        if not given.axes:
            return self.mode.from_tensor(tensor.detach(), static_shapes=True)  # type: ignore[no-any-return]
        shape = [*tensor.shape]
        for axis, name in enumerate(given.axes[: tensor.ndim]):
            if name == UNKNOWN:
                with self.mode.shape_env.ignore_fresh_unbacked_symbols():
                    shape[axis] = self.mode.shape_env.create_unbacked_symint()
            elif name:
                shape[axis] = self._symbols[name]
        with self.mode:
            return torch.empty(shape, dtype=tensor.dtype, device=tensor.device)

    def condition(self) -> Callable[[dict[str, int]], bool]:
        """Returns a test of whether other sizes take the branches that the traced ones took."""
        environment, names = self.mode.shape_env, [*self._symbols]
        code = environment.produce_guards_expression([*self._symbols.values()], ignore_static=False)
        return lambda sizes: bool(
            environment.evaluate_guards_expression(code or "True", [sizes[n] for n in names])
        )

    def evaluate(self, sizes: dict[str, int], value: Any) -> Any:
        """Returns what a symbolic number comes to for these sizes."""
        number = value.node.expr.subs({symbol: sizes[n] for symbol, n in self._names.items()})
        return value.node.pytype(number)


def _short_convolution(
    x: Any, weight: Any, bias: Any, stride: Any, padding: Any, dilation: Any, *others: Any
) -> Any:
    """Spells out a short filter for each channel, so that it fuses with what is around it."""
    is_transposed, _, groups = others
    is_plain = [*stride, *dilation] == [1, 1] and not is_transposed
    taps = weight.shape[-1]
    if not is_plain or weight.shape != (groups, 1, taps) or taps > _LONGEST_FILTER:
        return NotImplemented
    wide, weight = aten.constant_pad_nd(x, [*padding] * 2).float(), weight.float()
    count = wide.shape[2] - taps + 1
    total = wide.narrow(2, 0, count) * weight[:, :, 0]
    for tap in range(1, taps):
        total = total + wide.narrow(2, tap, count) * weight[:, :, tap]
    return (total if bias is None else total + bias[:, None]).to(x.dtype)


@contextlib.contextmanager
def _without_kernel_packages() -> Iterator[None]:
    """Makes this thread take transformers' PyTorch code where fla or mamba_ssm is installed.

    Their kernels cannot be traced, so transformers avoids them for an export too.
    """
    name, thread = "is_torchdynamo_exporting", threading.get_ident()
    with contextlib.ExitStack() as afterwards:
        if own := getattr(hub_kernels, name, None):
            afterwards.callback(setattr, hub_kernels, name, own)
            setattr(hub_kernels, name, lambda: threading.get_ident() == thread or own())
        yield


def trace(
    call: Callable[[dict[Hashable, Any]], torch.Tensor],
    inputs: dict[Hashable, Sized],
    symbols: Symbols,
    device: torch.device,
) -> GraphModule:
    """Traces `call` on a stand-in for each of `inputs`. The graph takes them in their order."""

    def flat(*given: torch.Tensor) -> torch.Tensor:
        with Rewrites():
            return call(dict(zip(inputs, given, strict=True)))

    stand_ins = [*map(symbols.stand_in, inputs.values())]
    table: Any = {aten.convolution.default: _short_convolution}
    try:
        with _without_kernel_packages():
            traced = make_fx(flat, table, tracing_mode="symbolic")(*stand_ins)
    except symbolic_shapes.GuardOnDataDependentSymNode as error:
        raise UnsupportedError(f"{_culprit(error)} waits for the GPU, to take a branch") from error
    traced.graph.eliminate_dead_code()
    _move_constants(traced, device)
    _refuse_host_work(traced.graph, device)
    return traced


def _culprit(error: Exception) -> str:
    owners = [frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__)]
    modules = [type(owner).__name__ for owner in owners if isinstance(owner, torch.nn.Module)]
    return f"its {modules[-1] if modules else 'forward'}"


def _move_constants(traced: GraphModule, device: torch.device) -> None:
    """Makes a buffer of each torch.tensor(...) and host range, as a CUDA graph cannot copy them."""
    known: dict[Node, torch.Tensor] = {}
    copies = (aten.lift_fresh_copy.default, aten._to_copy.default)
    for node in [*traced.graph.nodes]:
        is_range = getattr(node.target, "overloadpacket", None) is aten.arange
        if node.op == "get_attr":
            known[node] = getattr(traced, node.target)
        elif is_range and not node.all_input_nodes and node.meta["val"].device != device:
            known[node] = node.target(*node.args, **node.kwargs)
        elif node.target in copies and node.args[0] in known:
            known[node] = node.target(known[node.args[0]], **node.kwargs)
            traced.register_buffer(node.name, known[node])
            with traced.graph.inserting_before(node):
                constant = traced.graph.get_attr(node.name)
            # The buffer is cloned, because the model may write to the result.
            node.target, node.args, node.kwargs = aten.clone.default, (constant,), {}
    traced.graph.eliminate_dead_code()


def _refuse_host_work(graph: Graph, device: torch.device) -> None:
    waiting = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    for node in graph.nodes:
        value = node.meta.get("val")
        is_tensor = isinstance(value, torch.Tensor)
        if waiting & {*getattr(node.target, "tags", ())} and (
            not is_tensor or symbolic_shapes.free_unbacked_symbols(value)
        ):
            raise UnsupportedError(f"its forward waits for the GPU, in {node.target}")
        is_used = node.users or (node.op == "call_function" and node.is_impure())
        if is_tensor and is_used and value.ndim and value.device != device:
            raise UnsupportedError(f"its forward uses both {value.device} and {device}")
