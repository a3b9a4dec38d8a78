"""What a reviewer is shown and takes away, apart from MLflow itself."""

import base64
import hashlib
import json
import shutil
from html.parser import HTMLParser
from itertools import combinations, product
from pathlib import Path

import pytest
from helpers import DATA, MIXTRAL, QUIET, RECORDINGS, write_json

from kexp.bench.replay import Recording
from kexp.core.point import Point
from kexp.core.trial import Status, Trial
from kexp.report.attachments import failures_grid
from kexp.report.knob_effects import knob_effects
from kexp.report.pages import job_page
from kexp.report.titles import SHOWN, names_among
from kexp.results.run import Run
from kexp.tracking import ui

LABELS = ("kernel=fused_moe", "model=mixtral_8x7b", "model.tp=4", "hardware=h100")


class Report(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(Path(path).read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def replayed(cli, header, rows):
    with Path("t.csv").open("w") as file:
        print(header, *(",".join(map(str, row)) for row in rows), sep="\n", file=file)
    cli("run", "replay=t.csv", "strategy=grid", "out=run", QUIET)
    return Run.read(Path("run"))


def test_a_knob_is_not_blamed_for_its_branch(cli):
    sizes, values = (1, 2, 3), (1, 2)
    whole = [(n, "whole", block, "", "ok", 10 * block) for n, block in product(sizes, values)]
    split = [
        (n, "split", block, warps, "ok", 100 + warps + 10 * block) for n, block, warps in product(sizes, values, values)
    ]
    run = replayed(cli, "case.n,config.kind,config.block,config.stage2_warps,status,time_us", whole + split)
    assert [(effect.branch, effect.knob, round(effect.size, 3)) for effect in knob_effects(run)] == [
        (None, "kind", 11.1),
        ("whole", "block", 2),
        ("split", "block", 1.09),
        ("split", "stage2_warps", 1.009),
    ]


def test_a_knob_is_not_blamed_for_another_that_came_with_it(cli):
    configs = [(16, 64), (32, 64), (256, 64), (256, 32), (256, 16)]  # the small K were tried only with the slow M
    rows = [(n, M, K, "ok", 10 * n * (9 if M == 256 else 1)) for n in (1, 2, 3) for M, K in configs]
    effects = knob_effects(replayed(cli, "case.n,config.M,config.K,status,time_us", rows))
    assert [(effect.knob, round(effect.size, 3)) for effect in effects] == [("M", 9), ("K", 1)]


def test_a_search_of_mixtral_blames_the_knob_that_the_whole_recording_does(cli):
    cli("run", f"replay={MIXTRAL}", *LABELS, "out=run", QUIET)
    searched = Run.read(Path("run"))
    whole = Run(searched.folder, searched.manifest, Recording(MIXTRAL).trials)
    assert knob_effects(searched)[0].knob == knob_effects(whole)[0].knob == "BLOCK_SIZE_M"


def test_one_config_that_is_slow_on_every_case_is_no_effect(cli):
    points = product(range(1, 6), (1, 2, 3, 4), (4, 8))
    rows = [(n, block, warps, "ok", 70 if (block, warps) == (4, 4) else 10) for n, block, warps in points]
    effects = knob_effects(replayed(cli, "case.n,config.block,config.warps,status,time_us", rows))
    assert {effect.knob: effect.size for effect in effects}["warps"] == pytest.approx(1)


def test_one_slow_trial_is_no_effect(cli):
    rows = [(1, mode, size, "ok", 197 if (mode, size) == ("a", 1) else 100) for mode in "ab" for size in (1, 2)]
    run = replayed(cli, "case.n,config.mode,config.size,status,time_us", rows)
    assert [effect.slowdowns for effect in knob_effects(run)] == [[], []]
    assert "knobs" not in job_page(run).plots


def test_no_two_labels_of_a_knob_plot_overlap(cli):
    cli("run", f"replay={RECORDINGS / 'mla_128_heads.csv.gz'}", "strategy=random", "out=run", QUIET)
    figure = job_page(Run.read(Path("run"))).plots["knobs"]()
    figure.draw_without_rendering()
    (axes,) = figure.axes
    boxes = [text.get_window_extent() for text in (*axes.texts, *axes.get_yticklabels())]
    assert len(boxes) == 10 and not any(one.overlaps(other) for one, other in combinations(boxes, 2))
    assert all(figure.bbox.contains(*corner) for box in boxes for corner in box.corners())


def test_failures_that_differ_only_in_their_figures_have_one_cause():
    first = Run.read(DATA / "format_1" / "run")

    def failed(M, stages, status, error):
        return Trial(Point(M=M), Point(BLOCK=256, num_stages=stages), status, error=error)

    trials = [failed(1, 2, Status.ERROR, "ValueError: no")] + [
        failed(M, stages, Status.OUT_OF_RESOURCES, f"needs {stages * 65536:,} bytes")
        for M, stages in product((1, 2), (4, 5))
    ]
    grid = failures_grid([Run(first.folder, first.manifest, trials)])
    assert grid.columns[:6] == ["status", "configs", "cause", "they all have", "trials", "cases"]
    assert [row[:6] for row in grid.rows] == [
        ["out_of_resources", 2, "needs 262,144 bytes", "BLOCK=256", 4, "M=1; M=2"],
        ["error", 1, "ValueError: no", "BLOCK=256 num_stages=2", 1, "M=1"],
    ]


@pytest.mark.parametrize("swept", ["model.tp=2,4", "model=mixtral_8x7b,qwen3_30b_a3b", "seed=1,2"])
def test_the_start_of_a_name_tells_jobs_apart(cli, swept):
    Path("a_long_recording.csv").write_text("case.M,config.B,status,time_us\n1,1,ok,2\n")
    fixed = [word for word in LABELS if word.split("=")[0] != swept.split("=")[0]]
    cli("run", "-m", "replay=a_long_recording.csv", *fixed, swept, "out=sweep", QUIET)
    names = names_among([Run.read(path.parent) for path in Path("sweep").glob("*/run.json")])
    assert len({name[:SHOWN] for name in names}) == 2


def test_a_page_holds_what_export_writes_and_its_table_exports_alone(cli):
    cli("run", f"replay={MIXTRAL}", *LABELS, "budget.configs=8", "out=run", QUIET)
    page = job_page(Run.read(Path("run")))
    assert page.command.startswith("kexp run replay=") and page.params["incumbent_from"] == "the recording"
    Path("table (1).json").write_text(page.files["table.json"])
    for engine, source in product(("vllm", "sglang"), ("run", "table (1).json")):
        cli("export", source, "--format", engine, "--to", f"deploy/{engine}")
        (path,) = Path("deploy", engine).rglob("*.json")
        assert path.read_text() == page.files[str(path)]
        shutil.rmtree("deploy")
    assert "VLLM_TUNED_CONFIG_FOLDER" in page.files["deploy/vllm.txt"]


def test_a_file_that_cannot_be_exported_is_refused_with_the_cause(cli):
    def refusal(path, name="vllm"):
        return cli("export", path, "--format", name, "--to", "tuned", expect=2).stderr

    whole = json.loads((table := DATA / "format_1" / "run" / "table.json").read_text())
    assert "needs every trial" in refusal(table, "csv")
    assert "needs no export" in refusal(write_json("E=8.json", **{"1": {"BLOCK_SIZE_M": 16}}))
    assert "lacks provenance.timer" in refusal(write_json("bare.json", **whole | {"provenance": {}}))
    assert not Path("tuned").exists()


def test_a_report_is_one_file_with_every_job_in_it(cli):
    cli("run", "-m", f"replay={MIXTRAL}", *LABELS, "budget.configs=8", "seed=1,2", "out=sweep", QUIET)
    assert cli("report", "sweep", "--to", "sent.html").stdout == "Wrote sent.html\n"
    report, runs = Report("sent.html"), [Run.read(path.parent) for path in Path("sweep").glob("*/run.json")]
    addresses = [value for _, own in report.tags for name, value in own.items() if name in ("src", "href")]
    assert addresses and all(address.startswith("data:") for address in addresses)
    assert sum(tag == "img" for tag, _ in report.tags) == 2 + 2 * 2
    tables = [own["href"].partition(",")[2] for _, own in report.tags if own.get("download") == "table.json"]
    assert {base64.b64decode(text).decode() for text in tables} == {
        (run.folder / "table.json").read_text() for run in runs
    }
    assert all(f"{result.winner.time:,.1f}" in report.text for run in runs for result in run.results)


def test_a_users_text_stays_text_in_a_report(cli):
    texts = ["<script>alert(1)</script>", "<img src=x onerror=y>", "x [a](javascript:b)", "__init__", "&lt;", "*a*"]
    replayed(cli, "case.n,config.<b>,status,time_us", [(text, text, "ok", 5) for text in texts])
    Path("run").rename("<i>run")
    cli("report", "<i>run")
    report = Report("<i>run/report.html")
    assert not {tag for tag, _ in report.tags} & {"script", "b", "i", "em"}
    assert not any("onerror" in own or "javascript" in own.get("href", "") for _, own in report.tags)
    summary = report.text.partition("Files and origin")[0]
    assert [text for text in [*texts, "<i>run"] if text not in summary] == []


def charts_after(jobs):
    tag = None
    for number in range(0, jobs, 10):
        curves = [f"time_us by M - layer {hashlib.sha1(bytes(n)).hexdigest()[:9]}" for n in range(number, number + 10)]
        tag = ui.with_charts(tag, ["time_us by M", *curves])
    assert len(tag) <= 5000 and ui.with_charts(tag, ()) == tag
    view = ui.read_view(tag)
    keys = [chart["metricKey"] for chart in view["compareRunCharts"]]
    assert keys[:11] == ["time_us by M", *curves] and view["runsHiddenMode"] == "SHOW_ALL"
    return len(keys), view["compareRunSections"][0]["name"]


def test_the_chart_view_has_every_jobs_curve_or_says_where_the_others_are():
    assert charts_after(200) == (201, ui.ALL_CHARTS)
    count, heading = charts_after(500)
    assert 200 < count < 500 and heading == ui.SOME_CHARTS


def test_the_charts_of_an_earlier_release_stay_in_the_view():
    tag = ui.with_charts(json.dumps({"compareRunCharts": [{"metricKey": "gain by M"}]}), ["gain by n"])
    assert [chart["metricKey"] for chart in ui.read_view(tag)["compareRunCharts"]] == ["gain by n", "gain by M"]
