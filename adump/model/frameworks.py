"""The table of frameworks. Modules are named by strings, so each is imported only when needed."""

from dataclasses import dataclass
from functools import cache

from adump.model import extensions


@dataclass(frozen=True)
class Framework:
    package: str  # the top-level package of its tensors' classes
    adapter: str = ""  # a module with the functions of `adapters.Adapter`
    hooks: str = ""  # a context manager that takes a `Recorder` and records the operators
    references: str = ""  # a function from an operator to its reference, or to None
    prefixes: tuple[str, ...] = ()  # how the types of its operators begin
    context_key: str | None = None  # or the key that its operators have in their `context`
    companions: tuple[str, ...] = ()  # other packages whose versions a dump records
    signatures: str = ""  # a module that lets the name of one of its operators be a reference
    tracer: str = ""  # a module that records `@adump.record` functions under its compiler
    kernels: str = ""  # a function that stands in for `@adump.record` on its kernel objects


BUILT_IN = {
    "numpy": Framework("numpy", "adump.model.numpy_adapter"),
    "torch": Framework(
        "torch",
        "adump.model.torch_adapter",
        "adump.builders.torch.operators:recording",
        "adump.kernels.references.aten.reference:reference_for",
        prefixes=("aten.", "npu."),
        companions=("torch_npu",),
        signatures="adump.kernels.references.aten.signatures",
        tracer="adump.builders.torch.tracer",
    ),
    "triton": Framework("triton", kernels="adump.builders.triton.launches:recorded_kernel"),
    "jax": Framework("jax", "adump.model.jax_adapter", tracer="adump.builders.jax"),
    "jaxlib": Framework("jaxlib", "adump.model.jax_adapter"),
    "torch-modules": Framework("torch", hooks="adump.builders.torch.modules:recording"),
    "inductor": Framework(
        "torch",
        references="adump.kernels.references.compiled.reference:reference_for",
        prefixes=("inductor.",),
    ),
    "onnx": Framework(
        "onnx",
        references="adump.kernels.references.onnx.reference:reference_for",
        context_key="onnx",
        companions=("onnxruntime",),
        signatures="adump.kernels.references.onnx.signatures",
    ),
}


@cache
def frameworks() -> dict[str, Framework]:
    """The built-in frameworks and the plug-ins. A plug-in has all its parts in one module."""
    return BUILT_IN | {
        name: Framework(name, at, f"{at}:recording", f"{at}:reference_for", (f"{name}.",))
        for name, at in extensions.installed("frameworks").items()
    }
