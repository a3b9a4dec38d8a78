"""The file that a server reads for its Mamba layers. Linear attention has none."""

from collections.abc import Iterator

from kexp.engines import vllm
from kexp.engines.mamba import file
from kexp.engines.mamba.interface import INTERFACE
from kexp.engines.plan import Need, Served, Usage, Used, nothing_to_tune

LAYERS = "Mamba state update"


def needs(served: Served) -> Iterator[Need]:
    if served.layers and served.layers.linear_attentions:
        reason = f"the linear attention of {served.release} reads no table, and tunes itself as it runs"
        yield nothing_to_tune("mamba", "linear attention", "Triton or FlashInfer", reason)
    if not (mamba := served.layers and served.layers.mamba):
        return
    package = served.package(INTERFACE) if served.engine == vllm.NAME else None
    if served.engine != vllm.NAME or (package and not package.has(INTERFACE.tables_beside)):
        yield nothing_to_tune("mamba", LAYERS, "Triton", f"{served.release} has no table for its state update")
        return
    settings = {name: getattr(mamba, name) for name in ("heads", "head_dim", "state_size", "groups")}
    name = file.filename(settings | {"cache_dtype": mamba.cache_dtype or served.model.precision}, served.device)
    reason = f"Triton is the default of {served.release} for it, on every card"
    kernel = {"name": "vllm_mamba", **settings, **({"cache_dtype": mamba.cache_dtype} if mamba.cache_dtype else {})}
    yield Need(
        "mamba",
        LAYERS,
        Usage(Used.YES, "Triton", reason if mamba.version == 2 else f"{reason}, but kexp has only Mamba-2's layout"),
        {name: file.loaded_file(name, package.tables if package else None)},
        {"kernel": kernel} if mamba.version == 2 else None,
        {None: mamba.layers},
        in_prefill=False,
        variable=vllm.FOLDER_VARIABLE,
    )
