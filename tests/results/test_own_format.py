"""A user's own export format."""

from pathlib import Path

import pytest
from helpers import DATA, ROOT, table

RUN = DATA / "format_1" / "run"


def export(cli, code, **expected):
    Path("mine.py").write_text(f"import kexp\n{code}\n")
    return cli("export", RUN, "--format", "mine.py", "--to", "out", **expected)


def test_it_gets_a_table_and_names_its_files(cli):
    code = "def files(t): return {'a/b.txt': str([type(t) is kexp.Table, t.lookup(M=1).config]), 'c': ''}"
    assert export(cli, code).stdout.count("Wrote out/") == 2
    assert Path("out/a/b.txt").read_text() == str([True, table(RUN)["entries"][0]["config"]])


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("def files(table): return {}['key']", 'mine.py", line 2, in files'),
        ("import nothing_of_the_kind", 'mine.py", line 2, in <module>'),
        ("def file(table): ...", "must define files(table)"),
        ("def files(table): return 'text'", "must return {relative name: text}"),
        ("def files(table): return {'a': '', 'b': 1}", "must return {relative name: text}"),
        ("def files(table): return {'a': '', '../b': ''}", "not a file inside the folder of --to"),
    ],
)
def test_a_broken_format_is_named_and_writes_nothing(cli, code, message):
    error = export(cli, code, expect=2).stderr
    assert message in error and "kexp/" not in error.replace(str(RUN), "")
    assert [path.name for path in Path().iterdir()] == ["mine.py"]


def test_a_misspelt_format(cli):
    assert "Did you mean 'vllm'" in cli("export", RUN, "--format", "vlm", "--to", "out", expect=2).stderr


def test_the_example(cli):
    cli("export", RUN, "--format", ROOT / "experiments/extending/c_header.py", "--to", "out")
    (header,) = Path("out").glob("fused_moe_E8_*.h")
    first = table(RUN)["entries"][0]
    assert f"{{{', '.join(map(str, (first['case'] | first['config']).values()))}}}," in header.read_text()
