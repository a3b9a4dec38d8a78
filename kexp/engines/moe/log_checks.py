"""What a server's log says of a table: that it was loaded, or which file was asked for in its place."""

import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from kexp.engines.findings import CheckedTable, Finding, Level
from kexp.engines.moe.file import MoeName
from kexp.engines.moe.name_checks import differences
from kexp.engines.sglang import VERSION_FOLDER

LOADED = re.compile(r"(?:Using configuration|[Uu]s(?:e|ing) MoE kernel config) from (.+?\.json)")
ANY_NAME = re.compile(r"E=\d+,N=\d+,device_name=[^/\n]*?\.json")
DETERMINISTIC = "Deterministic inference is enabled"
PACKAGED = re.compile(r"/(?:fused_moe|triton_utils|fused_moe_triton)/configs/")


def check_log(checked: CheckedTable, engine: str, log: str) -> Iterator[Finding]:
    loaded = [path for path in LOADED.findall(log) if PurePosixPath(path).name == checked.path.name]
    if own := [path for path in loaded if _may_be(path, checked.path.absolute())]:
        yield Finding(Level.OK, "log", f"the server loaded {own[0]}")
    elif loaded:
        which = "its packaged file" if PACKAGED.search(loaded[0]) else "another file"
        yield Finding(Level.FAIL, "log", f"the server loaded {which} of this name, {loaded[0]}")
    elif DETERMINISTIC in log:
        yield Finding(Level.FAIL, "log", "the server ran in deterministic mode, which reads no table")
    else:
        yield Finding(Level.FAIL, "log", _what_it_asked_for(checked.path.name, engine, log))


def _may_be(logged: str, file: Path) -> bool:
    """The server may see the folder under another path, but the folder of a Triton version keeps its name."""
    folder = PurePosixPath(logged).parent.name
    is_other_version = VERSION_FOLDER.fullmatch(folder) and folder != file.parent.name
    return not is_other_version and bool(PACKAGED.search(str(file)) or not PACKAGED.search(logged))


def _what_it_asked_for(filename: str, engine: str, log: str) -> str:
    asked = list(dict.fromkeys(ANY_NAME.findall(log)))
    if filename in asked:
        return "the server asked for this name and did not find it, so it was not given this folder"
    if not asked:
        quiet = ", has VLLM_BATCH_INVARIANT set" if engine == "vllm" else ""
        return f"the server asked for no MoE file, so it chose another back end{quiet}, or has run no layer yet"
    name = MoeName.parse(filename)
    other = next((one for one in asked if name and one.endswith("_down.json") == name.down), asked[0])
    wanted = MoeName.parse(other)
    causes = list(differences(name, wanted, engine)) if name and wanted else []
    return f"the server asked for {other}" + "".join(f"; {cause}" for cause in causes)
