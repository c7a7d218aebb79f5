"""PyTorch's CUDA operators, computed by its CPU operators under CUDA's rules."""

import functools
import warnings

import torch

from tests.emulator.memory import POISON
from tests.simulated_gpu import runtime, tensors
from tests.simulated_gpu.tensors import CPU

aten = torch.ops.aten

UNCHANGED = {
    *("as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex"),
    *("resize_", "set_", "is_set_to", "record_stream", "is_pinned", "_pin_memory"),
    *("empty", "empty_strided", "_efficientzerotensor", "_local_scalar_dense"),
}
"""These launch no kernel, so PyTorch's own code runs."""

INDEXING = {"index", "_unsafe_index", "index_put", "index_put_", "_index_put_impl_"}
MATMULS = {"mm", "bmm", "mv", "dot", "addmm", "addmm_", "addmv", "addmv_", "baddbmm", "baddbmm_"}
NO_CPU_SCALARS = MATMULS | {"cat", "gather", "index_select", "scatter", "scatter_", "searchsorted"}
WAITING = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
MOST_POISONED = 2**28  # bytes; a larger allocation's pages stay uncommitted


class Operator:
    """The CUDA kernel of one overload."""

    def __init__(self, name, overload):
        self.name, self.overload = name, overload

    @functools.cached_property
    def operator(self):
        return getattr(getattr(aten, self.name), self.overload or "default")

    @functools.cached_property
    def parameters(self):
        return {parameter.name: parameter for parameter in self.operator._schema.arguments}

    @functools.cached_property
    def written_names(self):
        return [n for n, p in self.parameters.items() if p.alias_info and p.alias_info.is_write]

    @functools.cached_property
    def draws(self):
        return torch.Tag.nondeterministic_seeded in self.operator.tags

    def __call__(self, *positional, **keywords):
        with tensors.unobserved():
            return self._launch(dict(zip(self.parameters, positional, strict=False)) | keywords)

    def _launch(self, given):
        inputs = tensors.leaves(given)
        written = tensors.leaves([given.get(name) for name in self.written_names])
        device = _device_of(inputs, given)
        self._check(device, given, inputs, written)
        if self._waits(given):
            torch.cuda.current_stream(device).synchronize()
        if self.draws:  # so that PyTorch applies its rules for generators in graphs
            draw = own_kernel(aten.uniform_.default)
            draw(torch.empty(1, device=device), generator=given.get("generator"))
        stream = tensors.current_stream(device.index)
        runtime.announce(f"aten::{self.name}", device.index, stream)

        # A graph holds the values that its CPU scalars had.
        on_host = tensors.mapped(lambda t: tensors.alias(t) if t.is_cuda else t.clone(), given)
        deferred = runtime.is_capturing(device.index, stream) or not runtime.settings.executes
        used, result = self._rehearse(on_host) if deferred else self._compute(on_host, device)
        originals = dict(zip(map(id, tensors.leaves(used)), inputs, strict=True))
        unsized = {name for name in self.written_names if _is_empty(given.get(name))}

        def produced(arguments, result):
            """The CPU tensors that have no memory on the GPU yet."""
            known = set(map(id, tensors.leaves(arguments)))
            fresh = [t for t in tensors.leaves(result) if id(t) not in known]
            return [*fresh, *(arguments[name] for name in sorted(unsized))]

        values = produced(used, result)
        for value in values:
            if id(value) in originals:
                originals[id(value)].resize_(value.shape)
            else:
                originals[id(value)] = torch.empty_like(value, device=device)
        outputs = [originals[id(value)] for value in values]
        targets = [tensors.alias(output) for output in outputs]

        def compute():
            found = produced(*self._compute(on_host, device)) if deferred else values
            for target, value in zip(targets, found, strict=True):
                target.copy_(value)

        tensors.enqueue(device.index, compute, *map(tensors.spans, (inputs, written + outputs)))
        return tensors.mapped(lambda value: originals[id(value)], result)

    def _check(self, device, given, inputs, written):
        indices = tensors.leaves(given.get("indices")) if self.name in INDEXING else []
        for tensor in inputs:
            if tensor.device == device or (tensor.is_cpu and _is_among(tensor, indices)):
                continue
            is_scalar = tensor.is_cpu and not tensor.ndim and not _is_among(tensor, written)
            if not is_scalar or self.name in NO_CPU_SCALARS:
                raise RuntimeError(
                    "Expected all tensors to be on the same device, but found at least two "
                    f"devices, {device} and {tensor.device}! (in aten::{self.name})"
                )
        if self.name in MATMULS and not (inputs[0].is_floating_point() or inputs[0].is_complex()):
            raise NotImplementedError(f'"{self.name}_cuda" not implemented for {inputs[0].dtype}')
        if self.name == "linalg_lstsq" and given.get("driver") not in (None, "gels"):
            raise RuntimeError("torch.linalg.lstsq: `driver` other than `gels` is not supported")
        is_fused_step = self.name.startswith("_fused_") and torch.is_tensor(given.get("lr"))
        if is_fused_step and given["lr"].is_cuda and given["lr"].dtype != torch.float32:
            raise RuntimeError(f"expected scalar type Float but found {given['lr'].dtype}")
        if (generator := given.get("generator")) and generator.device.type != "cuda":
            raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")

    def _waits(self, given):
        """Whether the host needs a value from the GPU, or copies an index to it."""
        if self.name not in INDEXING:
            return bool(WAITING & set(self.operator.tags)) and not given.get("output_size")
        indices = tensors.leaves(given["indices"])
        fills = "values" in given and given["values"].numel() == 1 and len(indices) == 1
        return any(t.is_cpu or (t.dtype == torch.bool and not fills) for t in indices)

    def _rehearse(self, arguments):
        """Find the results' shapes while the inputs hold nothing yet."""
        try:
            return self._call(tensors.mapped(torch.zeros_like, arguments))
        except RuntimeError:  # zeros are valid indices, but not divisors or probabilities
            return self._call(tensors.mapped(torch.ones_like, arguments))

    def _compute(self, arguments, device):
        if not self.draws:
            return self._call(arguments)
        generator = arguments.get("generator") or torch.cuda.default_generators[device.index]
        offset = generator.get_offset()
        generator.set_offset(offset + 4)
        return self._call(arguments, seed=hash((generator.initial_seed(), offset)) % 2**63)

    def _call(self, arguments, seed=0):
        """Returns the arguments, and the CPU operator's result for them."""
        own = {name: self._for_cpu(name, arguments) for name in arguments}
        if self.name in MATMULS and tensors.leaves(own)[0].element_size() == 2:
            return arguments, self._multiply_in_float32(own)
        if "generator" in self.parameters:
            own["generator"] = torch.Generator().manual_seed(seed)
        elif self.draws:
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(seed)
                return arguments, self.operator(**own)
        return arguments, self.operator(**own)

    def _multiply_in_float32(self, own):
        """cuBLAS sums in float32 too, and the CPU's 16-bit matmuls are very slow."""
        dtype, *others = {tensor.dtype for tensor in tensors.leaves(own)}
        if others:
            return self.operator(**own)  # which refuses mixed dtypes
        result = self.operator(**tensors.mapped(torch.Tensor.float, own))
        if not self.written_names:
            return result.to(dtype)
        out = own[self.written_names[0]]
        return (out.resize_(result.shape) if _is_empty(out) else out).copy_(result)

    def _for_cpu(self, name, arguments):
        value = arguments[name]
        if isinstance(value, torch.device):
            return CPU
        # A Python number that PyTorch has wrapped in a tensor arrives here unwrapped.
        is_wrapped = isinstance(value, int | float) and str(self.parameters[name].type) == "Tensor"
        if is_wrapped and not torch._C._should_allow_numbers_as_tensors(self.name):
            dtype = torch.result_type(tensors.leaves(arguments)[0], value)
            return torch.tensor(value, dtype=dtype, device=CPU)
        return value


def _is_among(tensor, others):
    return any(tensor is other for other in others)


def _is_empty(value):
    return isinstance(value, torch.Tensor) and not value.numel()


def _device_of(inputs, given):
    device = next((t.device for t in inputs if t.is_cuda), None) or given["device"]
    return torch.device("cuda", torch.cuda.current_device()) if device.index is None else device


@functools.cache
def own_kernel(operator):
    """PyTorch's CUDA implementation, if first asked for before `install` has replaced it."""
    keys = torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)
    return functools.partial(torch.library.get_kernel(operator, "CUDA").call_boxed, keys)


def _poisoning(allocate):
    """Fresh memory holds NaN, so a result that nothing has written shows."""

    def allocate_poisoned(*arguments, **keywords):
        tensor = allocate(*arguments, **keywords)
        with tensors.unobserved():
            if 2 <= (size := tensor.untyped_storage().nbytes()) <= MOST_POISONED:
                memory = tensors.at(tensor.data_ptr(), size // 2 * 2, torch.int16)
                tensors.enqueue(tensor.device.index, lambda: memory.fill_(POISON))
        return tensor

    return allocate_poisoned


def _copies():
    """Between two devices PyTorch's own code runs, and calls cudaMemcpyAsync."""
    between, within = own_kernel(aten.copy_.default), Operator("copy_", "")
    each_within = Operator("_foreach_copy_", "")

    def copy_(to, source, non_blocking=False):
        if not isinstance(source, torch.Tensor):
            return to.fill_(source)
        if source._is_zerotensor():
            return to.zero_()
        return (within if to.device == source.device else between)(to, source, non_blocking)

    def copy_each_(targets, sources, non_blocking=False):
        if len({tensor.device for tensor in (*targets, *sources)}) == 1:
            return each_within(targets, sources, non_blocking)
        for to, source in zip(targets, sources, strict=True):
            to.copy_(source, non_blocking)

    return {"aten::copy_": copy_, "aten::_foreach_copy_": copy_each_}


@functools.cache
def install():
    """Returns the registrations, which last as long as that object."""
    kernels = {}
    own_kernel(aten.uniform_.default)
    for full_name in torch._C._dispatch_get_all_op_names():
        name, _, overload = full_name.removeprefix("aten::").partition(".")
        replaced = full_name.startswith("aten::") and name not in UNCHANGED
        if replaced and torch._C._dispatch_has_kernel_for_dispatch_key(full_name, "CUDA"):
            kernels[full_name] = Operator(name, overload)
    kernels |= _copies()
    kernels["aten::empty.memory_format"] = _poisoning(own_kernel(aten.empty.memory_format))
    kernels["aten::empty_strided"] = _poisoning(own_kernel(aten.empty_strided.default))
    registrations = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that a kernel is replaced
        for name, kernel in kernels.items():
            registrations.impl(name, kernel, "CUDA", allow_override=True)
    # These have no CPU operator.
    torch.backends.cudnn.enabled = False
    for name in ("flash", "mem_efficient", "cudnn"):
        getattr(torch.backends.cuda, f"enable_{name}_sdp")(False)
    return registrations
