"""The export format `mla`."""

from kexp.core.errors import InputError
from kexp.core.point import Config
from kexp.engines.exporting import knobs_of, require_sizes, safe_entries, tuned_device
from kexp.engines.mla import file
from kexp.tables.table import Table

ADVICE = (
    "To use it: pass table=kexp.load_table(FOLDER, QH=...) to kexp.kernels.mla_decode.decode.\n"
    "The vLLM fork's reader ignores the split count: for it, tune with kernel.fixed_splits=4."
)


def reads(config: Config) -> bool:
    """The fork has no balanced kinds. A config with no kind at all is left for `files` to refuse."""
    return file.KIND not in config or config[file.KIND] in file.REQUIRED


def files(table: Table) -> dict[str, str]:
    device, shapes, settings = (
        tuned_device(table, "an engine"),
        table.provenance["shapes"],
        table.provenance["settings"],
    )
    if file.KIND not in knobs_of(table) or tuple(table.axes) != file.AXES or "QH" not in shapes:
        raise InputError(f"{table.name} is no MLA run: it needs batch by kv_len, a {file.KIND}, and a model with MLA")
    require_sizes(table, ("QH", "KVH", "QKD", "VD"))
    rows = {
        (case["batch"], case["kv_len"]): (config, table.figures.get(case, {}).get("time_us"))
        for case, config in safe_entries(table)
    }
    cache_dtype = settings.get("cache_dtype") or settings.get("dtype")
    name = file.MlaName(shapes["QH"], shapes["KVH"], shapes["QKD"], shapes["VD"], cache_dtype, file.device_word(device))
    return {name.filename(): file.encode(rows)}
