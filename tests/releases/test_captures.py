"""A capture of each format still tunes and pins, and can be added to. The fixtures are never edited."""

import json
import shutil
from pathlib import Path

import pytest
from capturing import capture, launches, pin, statuses
from helpers import DATA, ON_CPU

STORED = DATA / "captures"


def unpack(version):
    """Copies the fixture here, as if it had been made here."""
    shutil.copytree(STORED / version, ".", dirs_exist_ok=True)
    shutil.copy(STORED / "program.py", ".")
    for folder in ("kexp", "libraries"):
        Path("project", folder).mkdir(parents=True)
    for path in (*Path("captured").glob("*.yaml"), *Path("captured").rglob("*.json")):
        path.write_text(path.read_text().replace("/project/program.py", str(Path("program.py").absolute())))
        path.write_text(path.read_text().replace("/project", str(Path("project").absolute())))


@pytest.mark.parametrize("version", ["format_1", "format_2"])
def test_a_capture_tunes_and_pins(cli, version):
    unpack(version)
    shutil.rmtree("tuned", ignore_errors=True)
    assert "name the knob in space.constraints" in cli("run", "captured", "out=tuned", *ON_CPU).stderr
    assert (statuses("autotuned"), statuses("plain")) == ({2: "ok", 64: "ok"}, {16: "ok"})
    cli("run", "captured/plain.yaml", "out=tuned/plain", *ON_CPU, "space.constraints=[BLOCK <= 64]")
    assert statuses("plain") == {16: "ok", 64: "ok"}, "the changelog's step for a tile larger than the launcher's"
    (entry,) = json.loads(Path("tuned/autotuned/table.json").read_text())["entries"]
    assert int(pin("program.py", flags=["--strict"]).stdout) == entry["config"]["BLOCK"]


def test_older_tables_serve_on_the_same_grounds_and_an_older_capture_gains_results():
    unpack("format_1")
    done = pin("program.py", flags=["--list-missed"])
    assert done.stdout == "64\n", "the author's own config needs no evidence"
    assert "program:plain: n=64 BLOCK=16 dtypes=fp32,fp32 (not pinned: " in done.stderr

    capture("program.py")
    (launch,) = launches("autotuned")
    assert launch["count"] == 2 and launch["blocks"]["1"]["after"] and not list(Path().rglob("*.safetensors"))
    assert "BLOCK: [16, 64]" in Path("captured/plain.yaml").read_text()
