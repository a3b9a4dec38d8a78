"""Whether SGLang looks where a LoRA file lies, and asks for its name."""

from collections.abc import Iterator

from kexp.core.point import Config, Point
from kexp.engines import sglang
from kexp.engines.common_checks import check_asked_for, check_named_file, target_in
from kexp.engines.csgmv import file
from kexp.engines.csgmv.interface import INTERFACE
from kexp.engines.csgmv.plan import needs
from kexp.engines.csgmv.tuning import SILENT
from kexp.engines.findings import CheckedTable, CompileTarget, Finding, Level
from kexp.engines.plan import Lora


def check(checked: CheckedTable) -> Iterator[Finding]:
    yield from check_named_file(checked, sglang.NAME, sglang.device_word)
    if not checked.table.provenance["triton"] or checked.path.absolute().parents[1].name != file.FOLDER:
        where = f"{file.version_folder(checked.triton)}, under {file.FOLDER_VARIABLE}"
        yield Finding(Level.FAIL, "folder", f"sglang looks for it in {where}")
    yield from check_asked_for(checked, sglang.NAME, needs, Lora(checked.table.provenance["shapes"]["R"], 1))


def compile_target(checked: CheckedTable) -> CompileTarget | str:
    facts, chunk = checked.table.provenance, min(entry.case["chunk"] for entry in checked.table.entries)
    return target_in(
        checked, INTERFACE, "kexp.kernels.sglang_lora", **facts["settings"], **facts["shapes"], chunk=chunk
    )


def compiled_part(config: Config, target: CompileTarget) -> Config:
    return Point({knob: (SILENT | config)[knob] for knob in file.KNOBS})
