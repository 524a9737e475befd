"""Pretend GPUs on the CPU: real values, and CUDA's refusals. kitlib's own `Cuda` class runs on them unchanged.

A storage that is "on a GPU" carries a `Block`, and Python sees its tensors as cuda:N.
Refused: mixed devices, .numpy(), CPU tensors over NCCL, pinning a device tensor, a fused Adam with mixed layouts, and
waiting for the device under torch.cuda.set_sync_debug_mode("error").
Modelled: a generator of the device's own, whether a context is open, and memory that stays reserved once it is freed.
Not modelled: streams, cuDNN, real NCCL, and any thread but the one that calls `install`.

It replaces private names of torch 2.8 to 2.14, and cannot be taken out of a process again.
"""

import contextlib
import dataclasses
from unittest import mock

import timm  # noqa: F401  (it and torch._dynamo look for a GPU when they are imported, so they come before `install`)
import torch
import torch._dynamo
import torch.distributed as dist
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

NAME, COUNT, CAPABILITY = "Pretend T4", 2, (7, 5)
MAY_MIX_DEVICES = {"copy_", "_foreach_copy_", "_to_copy", "_has_compatible_shallow_copy_type", "is_same_size"}
TAKE_NO_CPU_SCALARS = {"stack", "cat", "_fused_adamw_"}
TAKE_CPU_INDICES = {"index", "index_put_"}
READ_BACK = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2", "bincount"}


@dataclasses.dataclass
class State:
    current: int = 0
    context_open: bool = False
    refuses_waits: bool = False
    allocated: int = 0  # bytes
    reserved: int = 0
    destination: int | None = None  # of the tensors that the running call makes; None is the CPU
    destination_named: bool = False  # by the caller; else results lie beside their inputs
    over_nccl: bool = False  # the running collective
    nccl_groups: list = dataclasses.field(default_factory=list)
    generator: torch.Generator = dataclasses.field(default_factory=torch.Generator)


state = State()


@contextlib.contextmanager
def meanwhile(**changes):
    before = {name: getattr(state, name) for name in changes}
    vars(state).update(changes)
    try:
        yield
    finally:
        vars(state).update(before)


class Block:
    """A storage's memory on a GPU. It lives as long as the storage."""

    def __init__(self, gpu, size):
        self.gpu, self.size, self.state = gpu, size, state
        state.context_open = True
        state.allocated += size
        state.reserved = max(state.reserved, state.allocated)

    def __del__(self):
        self.state.allocated -= self.size


def storage_of(tensor):
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage()


def gpu_of(tensor):
    block = getattr(storage_of(tensor), "block", None)
    return block and block.gpu


def put_on(gpu, tensor):
    storage = storage_of(tensor)
    storage.block = None if gpu is None else Block(gpu, storage.nbytes())


def gpu_named(device):
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if device.type != "cuda":
        return None
    return state.current if device.index is None else device.index


def tensors_in(*trees):
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, Tensor)]


def wait_for_device(cause):
    if state.refuses_waits:
        raise RuntimeError(f"called a synchronizing CUDA operation ({cause})")


class Functions(TorchFunctionMode):
    """What Python sees: the device of a tensor, and the calls that name one."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        gpu = next((gpu for gpu in map(gpu_of, tensors_in(args, kwargs)) if gpu is not None), None)
        if gpu is not None:
            attribute = getattr(func.__self__, "__name__", "") if name == "__get__" else None
            if attribute == "device":
                return torch.device("cuda", gpu)
            if attribute in ("is_cuda", "is_cpu"):
                return attribute == "is_cuda"
            if name in ("numpy", "__array__"):
                raise TypeError(f"can't convert cuda:{gpu} device type tensor to numpy. Use Tensor.cpu() first.")
            if name == "tolist":
                wait_for_device(name)
            if func is Tensor.__deepcopy__:
                return self.move(args[0].detach(), gpu, copy=True).requires_grad_(args[0].requires_grad)
        if func is Tensor.cpu:
            return self.move(args[0], None)
        if func is Tensor.cuda:
            return self.cuda(*args, **kwargs)
        if func is Tensor.to:
            return self.to(*args, **kwargs)
        device = kwargs.get("device")
        if device is not None and name != "_parse_to" and torch.device(device).type in ("cuda", "cpu"):
            return self.make(func, gpu_named(device), args, kwargs | {"device": "cpu"})
        # What C++ makes from nothing, as in backward, lies beside the inputs.
        with meanwhile(destination=gpu, destination_named=False):
            return func(*args, **kwargs)

    def cuda(self, tensor, device=None, non_blocking=False):
        return self.move(tensor, gpu_named("cuda" if device is None else device), non_blocking=non_blocking)

    def to(self, tensor, *args, copy=False, **kwargs):
        device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
        if args and isinstance(args[0], Tensor):
            target = gpu_of(args[0])
        else:
            target = gpu_named(device) if device else gpu_of(tensor)
        return self.move(tensor, target, dtype, non_blocking, copy, layout)

    def move(self, tensor, target, dtype=None, non_blocking=False, copy=False, layout=None):
        crosses = gpu_of(tensor) != target
        if crosses and (target is None or not non_blocking):
            wait_for_device("a copy between devices")
        with meanwhile(destination=target, destination_named=True):
            return tensor.to(dtype or tensor.dtype, copy=copy or crosses, memory_format=layout or torch.preserve_format)

    def make(self, func, gpu, args, kwargs):
        if func is torch.as_tensor and isinstance(args[0], Tensor):
            return self.move(args[0], gpu, kwargs.get("dtype"))
        with meanwhile(destination=gpu, destination_named=True):
            result = func(*args, **kwargs)
        if gpu is not None and func in (torch.tensor, torch.as_tensor):
            wait_for_device("a tensor made from the host's values")
            put_on(gpu, result)
        return result


class Kernels(TorchDispatchMode):
    """What the kernels see: they refuse what CUDA's would, and leave their results on the device."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        indexes_a_gpu = name in TAKE_CPU_INDICES and gpu_of(args[0]) is not None
        inputs = tensors_in(args[:1] + args[2:] if indexes_a_gpu else args, kwargs)
        gpus = {gpu_of(tensor) for tensor in inputs} - {None}
        if func.namespace == "c10d":
            check_collective(inputs)
        elif gpus:
            check_devices(func, args, inputs, gpus)
            check_waits(name, args)
            if name.startswith("_fused_adam"):
                check_layouts(*args[:4])

        gpu = state.destination if state.destination_named or not inputs else min(gpus, default=None)
        draws_there = gpu is not None and torch.Tag.nondeterministic_seeded in func.tags
        with device_generator() if draws_there else contextlib.nullcontext():
            result = func(*args, **kwargs)
        old = {id(storage_of(tensor)) for tensor in inputs}
        for tensor in tensors_in(result):
            if id(storage_of(tensor)) not in old or (name == "lift_fresh" and state.destination_named):
                put_on(gpu, tensor)
        return result


def check_collective(inputs):
    if state.over_nccl and any(gpu_of(tensor) is None for tensor in inputs):
        raise RuntimeError("No backend type associated with device type cpu")
    if state.over_nccl and not all(tensor.is_contiguous() for tensor in inputs):
        raise ValueError("Tensors must be contiguous")
    if not state.over_nccl and any(gpu_of(tensor) is not None for tensor in inputs):
        wait_for_device("gloo carries tensors through the host")


def check_devices(func, args, inputs, gpus):
    name = func.overloadpacket.__name__
    if name in MAY_MIX_DEVICES:
        return
    writes_to_cpu = func._schema.is_mutable and isinstance(args[0], Tensor) and gpu_of(args[0]) is None
    on_cpu = [tensor for tensor in inputs if gpu_of(tensor) is None and tensor.numel()]
    reads_cpu = any(tensor.dim() or name in TAKE_NO_CPU_SCALARS for tensor in on_cpu)
    if len(gpus) > 1 or writes_to_cpu or reads_cpu:
        raise RuntimeError(f"Expected all tensors to be on the same device, but found cuda and cpu ({name})")


def check_waits(name, args):
    if name in READ_BACK:
        wait_for_device(name)
    if name == "index" and any(index is not None and index.dtype == torch.bool for index in args[1]):
        wait_for_device("a mask decides the result's shape")
    if name == "copy_" and gpu_of(args[0]) != gpu_of(args[1]) and not any(args[2:]):
        wait_for_device("a copy between devices")


def check_layouts(*lists):
    """As in ForeachUtils.h: strides must agree, except along an axis of size 1."""
    for group in zip(*lists, strict=True):
        strides = {tuple(tensor.stride(axis) for axis, size in enumerate(tensor.shape) if size > 1) for tensor in group}
        if len(strides) > 1:
            raise RuntimeError("params, grads, exp_avgs, and exp_avg_sqs must have same dtype, device, and layout")


@contextlib.contextmanager
def device_generator():
    hosts = torch.default_generator.get_state()
    torch.default_generator.set_state(state.generator.get_state())
    try:
        yield
    finally:
        state.generator.set_state(torch.default_generator.get_state())
        torch.default_generator.set_state(hosts)


def opening_context(function):
    def call(*args, **kwargs):
        state.context_open = True
        return function(*args, **kwargs)

    return call


def replace_cuda_module():
    stream = mock.Mock()
    vars(torch.cuda).update(
        is_available=lambda: True,
        device_count=lambda: COUNT,
        is_initialized=lambda: state.context_open,
        is_current_stream_capturing=lambda: False,
        current_device=opening_context(lambda: state.current),
        set_device=opening_context(lambda device: setattr(state, "current", gpu_named(device))),
        get_device_name=opening_context(lambda *_: NAME),
        get_device_capability=opening_context(lambda *_: CAPABILITY),
        Stream=opening_context(lambda *_: stream),
        current_stream=opening_context(lambda *_: stream),
        stream=lambda _: contextlib.nullcontext(),
        synchronize=opening_context(lambda *_: wait_for_device("synchronize")),
        set_sync_debug_mode=lambda mode: setattr(state, "refuses_waits", mode == "error"),
        manual_seed=state.generator.manual_seed,
        manual_seed_all=state.generator.manual_seed,
        memory_allocated=lambda *_: state.allocated,
        memory_reserved=lambda *_: state.reserved,
        empty_cache=lambda: setattr(state, "reserved", state.allocated),
    )
    torch.accelerator.current_accelerator = lambda *_, **__: None
    torch.accelerator.is_available = lambda: False
    Tensor.record_stream = lambda *_: None


def replace_pinning():
    real_empty = torch.empty

    @opening_context
    def pin(tensor):
        if gpu_of(tensor) is not None:
            raise RuntimeError("cannot pin 'torch.cuda.FloatTensor' only dense CPU tensors can be pinned")
        pinned = tensor.clone()
        storage_of(pinned).pinned = True
        return pinned

    def empty(*shape, pin_memory=False, **options):
        tensor = real_empty(*shape, **options)
        return pin(tensor) if pin_memory else tensor

    torch.empty, Tensor.pin_memory = empty, pin
    Tensor.is_pinned = lambda tensor: getattr(storage_of(tensor), "pinned", False)


def replace_nccl():
    real_new_group = dist.new_group

    def new_group(backend=None, **options):
        group = real_new_group(backend="gloo", **options)
        if backend == "nccl":
            state.nccl_groups.append(group)
        return group

    def noting_the_backend(collective):
        def call(*args, **kwargs):
            given = (*args, *kwargs.values())
            with meanwhile(over_nccl=any(item is group for item in given for group in state.nccl_groups)):
                return collective(*args, **kwargs)

        return call

    dist.new_group = new_group
    dist.all_reduce, dist.broadcast = noting_the_backend(dist.all_reduce), noting_the_backend(dist.broadcast)


def replace_what_asks_cpp():
    """C++ sees only the CPU."""
    real_autocast, real_grouping = torch.autocast.__init__, torch._C._group_tensors_by_device_and_dtype

    def autocast(self, device_type, *args, **kwargs):
        real_autocast(self, device_type.replace("cuda", "cpu"), *args, **kwargs)

    def grouping(lists, with_indices=False):
        groups = real_grouping(lists, with_indices)
        return {(tensors_in(group)[0].device, dtype): group for (_, dtype), group in groups.items()}

    torch.autocast.__init__, torch._C._group_tensors_by_device_and_dtype = autocast, grouping


def install():
    replace_cuda_module()
    replace_pinning()
    replace_nccl()
    replace_what_asks_cpp()
    Functions().__enter__()
    Kernels().__enter__()
