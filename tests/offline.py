"""Compiling for a GPU that is not here. Import it in a process where Triton's interpreter is off."""

from types import SimpleNamespace

import triton
from triton.backends.compiler import GPUTarget

from kexp.bench.kernel.compiler import Compiler, Discovery
from kexp.core.experiment import Kernel

triton.runtime.driver.set_active(
    SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )
)


def discover(*calls):
    with Discovery().open() as discovery:
        return [discovery.needs(call) for call in calls]


def compile_ahead(source, builds, **settings):
    compiler = Compiler(Kernel("test", source, settings), SimpleNamespace(enter=lambda stage: None))
    for build in builds:
        compiler.build(build.recipe)


def warm_up(call):
    """The kernels that the call launches, compiled by Triton's own path, and whether each came from the disk cache."""
    launch, kernels, hits = triton.JITFunction.run, [], []
    triton.knobs.compilation.listener = lambda cache_hit, **_: hits.append(cache_hit)
    triton.JITFunction.run = lambda *args, **kwargs: kernels.append(launch(*args, **kwargs | {"warmup": True}))
    try:
        call()
    finally:
        triton.JITFunction.run = launch
    return kernels, hits
