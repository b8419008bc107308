"""A second device on a machine that has none: real values, CUDA's rules on mixing devices, and a log of its work.

    def job(folder):                        # at module level; `stand_in.run(job, folder)` returns its result
        model = load(folder).to(stand_in.DEVICE)
        with stand_in.recording() as log:
            model(...)
        return len(log.launches), log.waits, log.peak_bytes

Its tensors are ordinary ones whose memory is really the host's, and each operator runs its CPU kernel on that memory.
The Triton backend's host code runs up to each launch, and the reference then gives the values. It has no streams,
graphs or collectives. Torch cannot forget a device, so it lives in a process of its own.
"""

import contextlib
import dataclasses
import functools
import sys
import weakref

import torch
import torch.nn.functional as F
from torch.utils import backend_registration
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.ranks import on_ranks

NAME = "standin"
DEVICE = f"{NAME}:0"
aten = torch.ops.aten

_VIEWS = {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "is_set_to"}
_FREE = {"empty", "empty_strided", "resize_", "set_"}
_WAITS = {"_local_scalar_dense", "nonzero", "equal", "masked_select", "_unique2", "unique_consecutive", "bincount"}
_INDEXING = {"index", "index_put_", "_index_put_impl_"}
_kept = []


@dataclasses.dataclass
class Log:
    launches: list = dataclasses.field(default_factory=list)
    """Operators, Triton kernels and copies, by name."""
    waits: list = dataclasses.field(default_factory=list)
    """Each time that CUDA would block the host, with the line that asked. A copy does unless it is `non_blocking`."""
    bytes_in: int = 0
    """Copied to the device."""
    peak_bytes: int = 0


class _State:
    log, held = Log(), 0


def held_bytes():
    """What the device's live tensors take now."""
    return _State.held


@contextlib.contextmanager
def recording():
    _State.log = Log(peak_bytes=_State.held)
    try:
        yield _State.log
    finally:
        _State.log = Log()


def run(function, *arguments):
    """The function's result, from a process that has the device. It must hold no tensor of that device."""
    return on_ranks(1, _installed, function, *arguments)[0]


def _installed(function, *arguments):
    install()
    torch.manual_seed(0)
    return function(*arguments)


def on_host(tensor):
    """The same memory as a CPU tensor, without a trace in the log."""
    if tensor.device.type != NAME:
        return tensor
    memory = getattr(tensor.untyped_storage(), "host", None)
    view = torch.empty(0, dtype=tensor.dtype, device="cpu")
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    return view.set_(torch.UntypedStorage(0) if memory is None else memory, *layout)


def _release(size):
    _State.held -= size


def _on_device(host, tensor=None):
    """A device tensor that takes over the memory of a CPU one."""
    memory = host.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), torch.device(DEVICE), memory.nbytes())
    storage.host = memory
    _State.held += memory.nbytes()
    _State.log.peak_bytes = max(_State.log.peak_bytes, _State.held)
    weakref.finalize(storage, _release, memory.nbytes())
    tensor = torch._C._acc.create_empty_tensor((0,), host.dtype) if tensor is None else tensor
    _as_cpu(aten.set_.source_Storage_storage_offset, tensor, storage, host.storage_offset(), host.shape, host.stride())
    return tensor


def _as_cpu(operator, *args, **kwargs):
    """The CPU's kernel, for an operator that touches no values."""
    return operator.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args, **kwargs)


def _wait(what):
    frame = sys._getframe()
    while frame.f_back and (frame.f_code.co_filename == __file__ or "/torch/" in frame.f_code.co_filename):
        frame = frame.f_back
    _State.log.waits.append(f"{what} at {'/'.join(frame.f_code.co_filename.split('/')[-2:])}:{frame.f_lineno}")


def _copy(source, target, non_blocking=False):
    on_host(target).copy_(on_host(source))
    _State.log.launches.append("copy")
    if source.device != target.device:
        _State.log.bytes_in += target.nbytes * source.is_cpu
        if not non_blocking:
            _wait(f"copy to {target.device.type}")
    return target


def _operate(operator, *args, **kwargs):
    name = operator.overloadpacket.__name__
    if name in _VIEWS or name == "set_":
        return _as_cpu(operator, *args, **kwargs)
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    # CUDA takes CPU scalars, and CPU indices, which it copies.
    strays = [x for x in tensors if x.device.type != NAME and x.dim()]
    if strays and (name not in _INDEXING or args[0].is_cpu):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {operator} got {strays[0].device}")
    masked = name in _INDEXING and any(x is not None and x.dtype == torch.bool for x in args[1])
    if name in _WAITS or strays or masked:
        _wait(name)
    if name not in _FREE:
        _State.log.launches.append(name)

    hosts = {id(x): on_host(x) for x in tensors}
    originals = {id(hosts[id(x)]): x for x in tensors}
    args, kwargs = tree_map_only(torch.Tensor, lambda x: hosts[id(x)], (args, kwargs))
    if name == "histc":  # which counts integers only on CUDA
        return _on_device(torch.histc(args[0].float(), *args[1:]).to(args[0].dtype))
    results = operator(*args, **kwargs | ({"device": torch.device("cpu")} if "device" in kwargs else {}))

    def returned(host):
        tensor = originals.get(id(host))
        unchanged = tensor is not None and (host.shape, host.stride()) == (tensor.shape, tensor.stride())
        return tensor if unchanged else _on_device(host, tensor)

    return tree_map_only(torch.Tensor, returned, results)


class _Crossing(torch.autograd.Function):
    """Lets autograd follow a tensor to the host and back."""

    @staticmethod
    def forward(ctx, tensor, backward_launch=None):
        ctx.launch = backward_launch
        return _on_device(tensor.clone()) if tensor.is_cpu else on_host(tensor)

    @staticmethod
    def backward(ctx, grad):
        _State.log.launches += [ctx.launch] if ctx.launch else []
        return _Crossing.apply(grad), None


def _attention(query, key, value, attn_mask=None, *args, **kwargs):
    """One launch each way, as on CUDA, where torch would otherwise spell out the maths."""
    if attn_mask is not None and attn_mask.device != query.device:
        raise RuntimeError(f"Expected all tensors to be on the same device, but the mask is on {attn_mask.device}")
    name = "attention" if attn_mask is None else "masked_attention"
    _State.log.launches.append(name)
    inputs = (None if x is None else _Crossing.apply(x) for x in (query, key, value, attn_mask))
    out = F.scaled_dot_product_attention(*inputs, *args, **kwargs).transpose(1, 2).contiguous()
    return _Crossing.apply(out, f"{name}_backward").transpose(1, 2)


def _flash_attention(query, key, value, bounds, key_bounds, longest, longest_keys, rate, causal, debug, *, scale=None):
    """With the demands that torch's CUDA kernel makes of a variable-length call."""
    assert query.dtype == key.dtype == value.dtype != torch.float32
    assert all(x.dim() == 3 and x.stride(2) == 1 and x.shape[2] == query.shape[2] for x in (query, key, value))
    assert (bounds.dtype, bounds.device) == (torch.int32, query.device)
    lengths = on_host(bounds).diff().tolist()
    assert (key_bounds is bounds, longest, longest_keys) == (True, max(lengths), max(lengths))
    _State.log.launches.append("flash_attention")
    hosts = [_Crossing.apply(x) for x in (query, key, value)]
    for host in filter(lambda x: x.requires_grad, hosts):
        host.register_hook(lambda grad: grad.contiguous())  # as the kernel's gradients are
    documents = zip(*(x.transpose(0, 1).split(lengths, 1) for x in hosts), strict=True)
    options = {"dropout_p": rate, "is_causal": causal, "scale": scale, "enable_gqa": True}
    out = torch.cat([F.scaled_dot_product_attention(*heads, **options).transpose(0, 1) for heads in documents])
    return _Crossing.apply(out, "flash_attention_backward"), *[query.new_empty(0)] * 4


def _give_triton_values():
    import triton
    from triton.runtime.interpreter import InterpretedFunction

    from hf_moe_shard.kernels import Backend
    from hf_moe_shard.kernels.gpu import TritonBackend

    def launch(kernel, *args, **options):
        _State.log.launches.append(kernel.__name__)

    def operate(name, real, *args, **kwargs):
        results = real(*args, **kwargs)
        args, kwargs = tree_map_only(torch.Tensor, on_host, (args, kwargs))
        values = getattr(Backend(), name)(*args, **kwargs)
        for result, value in zip(tree_leaves(results), tree_leaves(values), strict=True):
            assert (result.shape, result.dtype) == (value.shape, value.dtype), name
            on_host(result).copy_(value)
        return results

    triton.JITFunction.run = InterpretedFunction.run = launch
    real, both = TritonBackend(), TritonBackend()
    for name in vars(Backend).keys() & vars(TritonBackend).keys():
        if not name.startswith("_") and callable(getattr(Backend, name)):
            setattr(both, name, functools.partial(operate, name, getattr(real, name)))
    return both


class _Module(backend_registration._DummyBackendModule):
    """What `torch.cuda` is to CUDA."""

    _initialized = True

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)

    def device(self, device):
        return contextlib.nullcontext()

    def synchronize(self, device=None):
        _wait("synchronize")


@functools.cache
def install():
    from hf_moe_shard import kernels

    backend_registration._setup_privateuseone_for_python_backend(NAME, _Module())
    torch.autograd.set_multithreading_enabled(False)
    torch.accelerator.empty_cache = torch.accelerator.memory.empty_cache = lambda: None
    everything, operators = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    _kept.extend([everything, operators])
    everything.fallback(_operate, "PrivateUse1")
    operators.impl("_copy_from", _copy, "PrivateUse1")
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        operators.impl("scaled_dot_product_attention", _attention, key)
        # As with CUDA, a parameter's `data` may be set to a tensor of the other device.
        operators.impl("_has_compatible_shallow_copy_type", lambda *tensors: True, key)
        operators.impl("_flash_attention_forward", _flash_attention, key)
    torch.backends.cuda.can_use_flash_attention = lambda call: call.query.dtype != torch.float32

    choose, backend = kernels._choose, _give_triton_values()
    kernels._choose = lambda device, name: backend if (device.type, name) == (NAME, "auto") else choose(device, name)
