"""The docs' `sh` blocks hold the commands that need no GPU. They run here, in order, page by page."""

import re
import shlex
from pathlib import Path

import pytest
import yaml
from helpers import QUIET, ROOT

from kexp.cli.groups import CONF

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def commands(page):
    blocks = re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL)
    return [shlex.split(line)[1:] for block in blocks for line in block.splitlines() if line.startswith("kexp ")]


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)], ids=lambda page: page.name)
def test_commands_run_as_typed(cli, page):
    for folder in ("benchmarks", "experiments", "tests"):
        Path(folder).symlink_to(ROOT / folder)
    for words in commands(page):
        assert cli(*words, *([QUIET] if words[0] == "run" else [])).stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([^)#:]+)[)#]", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_every_key_is_documented():
    config, manual = yaml.safe_load((CONF / "config.yaml").read_text()), "".join(page.read_text() for page in PAGES)
    del config["defaults"], config["hydra"]
    keys = [
        f"{key}.{sub}" if sub else key for key, subs in config.items() for sub in (subs if type(subs) is dict else [""])
    ]
    assert [key for key in keys if f"`{key}`" not in manual] == []
