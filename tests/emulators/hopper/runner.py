"""An executor that interprets the Gluon kernels' modules, with Gluon's API replaced by the emulated hardware."""

import ast
import inspect
from random import Random
from types import SimpleNamespace

import triton.language as tl
from triton.runtime.errors import InterpreterError
from triton.runtime.interpreter import InterpretedFunction

from spq_kernels.gpu import attention_gluon, matmul_sm90, tensor_cores
from spq_kernels.runtime.interpreter import InterpreterExecutor, to_interpreter_argument
from spq_kernels.runtime.launch import TensorMap, map_leaves, resolve_views
from tests.emulators.hopper.hardware import Hardware, TensorDescriptor, to_int
from tests.emulators.hopper.scheduler import Scheduler

# The modules of each kernel, which are executed in one namespace.
MODULES = {"specialized_kernel": [matmul_sm90], "gluon_attention_kernel": [tensor_cores, attention_gluon]}
SOURCES = {name: "\n".join(map(inspect.getsource, modules)) for name, modules in MODULES.items()}


class _Language:
    """Replaces `gluon.language` with `triton.language`, ignoring all layouts."""

    shared_memory_descriptor = None

    def __init__(self, hardware, scheduler):
        self.allocate_shared_memory = hardware.allocate_shared_memory
        self.warp_specialize = lambda jobs, warps, registers: scheduler.run(jobs)
        self.static_range = lambda count: range(to_int(count))
        self.NVMMADistributedLayout = self.NVMMASharedLayout = self.BlockedLayout = lambda *_: None
        self.DotOperandLayout = self.num_warps = lambda *_: None
        self.set_auto_layout = lambda values, layout: values
        self.full = lambda shape, value, dtype, layout: tl.full(shape, value, dtype)
        self.zeros = lambda shape, dtype, layout: tl.full(shape, 0, dtype)
        self.cdiv = lambda size, step: (size + step - 1) // step
        self.inline_asm_elementwise = self._emulate_mov

    @staticmethod
    def _emulate_mov(assembly, constraints, operands, *_):
        assert assembly == "mov.b32 $0, $1;"
        return operands[0]

    def __getattr__(self, name):
        return getattr(tl, name)


def _is_replaced_import(node):
    module = getattr(node, "module", "")
    return module.startswith("triton.experimental") or module.endswith(("compatibility", "tensor_cores"))


def _load_kernel(name, source, random):
    scheduler = Scheduler(random)
    hardware = Hardware(scheduler)
    hardware.MBarrierLayout, hardware.tensor_descriptor = (lambda: None), TensorDescriptor
    builtins = hardware.barrier, hardware.async_load, hardware.async_store, hardware.copy_async
    namespace = dict.fromkeys(("hopper", "mbarrier", "tma", "async_copy"), hardware) | {
        "__name__": __name__,
        "gluon": SimpleNamespace(jit=lambda function: function, constexpr_function=lambda function: function),
        "gl": _Language(hardware, scheduler),
        "range": lambda *bounds: (tl.full([], index, tl.int32) for index in range(*map(to_int, bounds))),
        "get_gluon_builtins": lambda: (*builtins, lambda box, *arguments: box.reinterpret(*arguments)),
    }
    module = ast.parse(source)
    module.body = [node for node in module.body if not _is_replaced_import(node)]
    exec(compile(module, name, "exec"), namespace)
    namespace["wait_for_previous_grid"] = hardware.wait_for_previous_grid
    if name == "specialized_kernel":
        return lambda maps, *arguments: namespace[name](_convert_tensor_maps(maps), *arguments)
    return lambda *arguments: scheduler.run([(namespace[name], arguments)])


def _convert_tensor_maps(maps):
    def convert(value):
        if isinstance(value, TensorMap):
            return TensorDescriptor(*value, is_constant=value is maps.weight)
        return tuple(map(convert, value)) if isinstance(value, tuple) else value

    return type(maps)(*convert(maps))


@InterpretedFunction
def _run_program(arguments, BODY: tl.constexpr):
    BODY(arguments)


class EmulatedHopper:
    """Runs the Gluon kernels on the emulator, and all other kernels in Triton's interpreter.

    `seed` selects the interleaving. `edit` is a pair (old, new) of source fragments that injects a bug into a kernel.
    """

    def __init__(self, target, seed=0, edit=None):
        occurrences = edit and sum(source.count(edit[0]) for source in SOURCES.values())
        assert edit is None or occurrences == 1, f"{edit[0]!r} must occur once in the kernels, found {occurrences}"
        self.target, self._interpreter = target, InterpreterExecutor(target)
        self._kernels = {
            name: _load_kernel(name, source.replace(*edit) if edit else source, Random(seed))
            for name, source in SOURCES.items()
        }
        self.load, self.is_capturing = self._interpreter.load, self._interpreter.is_capturing

    def prepare(self, launches):
        def run(base_tensors):
            for launch in launches:
                if launch.kernel.__name__ in self._kernels:
                    self._emulate(launch, resolve_views(launch.arguments, base_tensors))
                else:
                    self._interpreter.prepare([launch])(base_tensors)

        return run

    def _emulate(self, launch, arguments):
        kernel = self._kernels[launch.kernel.__name__]
        # The matmul's first argument, its tensor maps, bypasses the interpreter.
        bypass_count = int(launch.kernel is matmul_sm90.specialized_kernel)
        try:
            _run_program[(launch.program_count,)](
                map_leaves(to_interpreter_argument, arguments[bypass_count:]),
                lambda interpreted_arguments: kernel(*arguments[:bypass_count], *interpreted_arguments),
            )
        except InterpreterError as error:
            while isinstance(error, InterpreterError) and error.__cause__:  # one wrapper per nested function
                error = error.__cause__
            raise error from None
