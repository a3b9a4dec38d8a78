import json
import re
import signal
import socket
import subprocess
import urllib.request
from datetime import datetime
from importlib.util import find_spec
from pathlib import Path

import pytest
from helpers import (
    COMMAND,
    MIXTRAL,
    QUIET,
    RECORDINGS,
    environment,
    kexp,
    mlflow_client,
    python,
    table,
    wait_for_no_process_in,
)

from kexp.tracking.tracker import Store, Tracker
from kexp.tracking.ui import read_view

REPLAY = ("run", f"replay={MIXTRAL}", "strategy=random", "out=run")


def parents_and_children():
    client = mlflow_client("outputs/mlflow.db")
    runs = client.search_runs([client.get_experiment_by_name("kexp").experiment_id])
    children = [run for run in runs if "mlflow.parentRunId" in run.data.tags]
    return client, [run for run in runs if run not in children], children


def test_a_run_for_the_job_and_a_child_for_each_case_without_duplicates_on_resume(cli):
    cli(*REPLAY, "budget.configs=8")
    cli(*REPLAY, "budget.configs=20")
    client, (parent,), children = parents_and_children()
    assert parent.info.run_name == "run (replay)"
    assert (parent.data.metrics["configs"], parent.data.params["strategy"]) == (20, "random")
    artifacts = {artifact.path for artifact in client.list_artifacts(parent.info.run_id)}
    files = {"experiment.yaml", "table.json", "summary.md", "results.csv", "report.html"}
    assert artifacts == {*files, "time.png", "knobs.png"}
    assert all(Path("run", name).exists() for name in files)
    manifest = json.loads(Path("run/run.json").read_text())
    assert parent.info.start_time == round(1000 * datetime.fromisoformat(manifest["created"]).timestamp())
    assert parent.info.end_time - parent.info.start_time == pytest.approx(1000 * manifest["wall_s"], abs=1)
    times = {int(child.data.params["M"]): child.data.metrics["time_us"] for child in children}
    assert len(children) == 18
    assert times == {entry["case"]["M"]: entry["time_us"] for entry in table("run")["entries"]}
    assert {point.step: point.value for point in client.get_metric_history(parent.info.run_id, "time_us by M")} == times
    assert {child.data.params["strategy"] for child in children} == {"random"}
    trials = client.load_table(parent.info.experiment_id, "trials.json", [children[0].info.run_id])
    assert list(trials["M"]) == [int(children[0].data.params["M"])] * 20


def test_a_sweep_keeps_one_page_as_it_grows(cli):
    Path("t.csv").write_text("case.n,config.B,status,time_us\n1,1,ok,2\n1,2,ok,3\n2,1,ok,4\n2,2,ok,3\n")
    for seeds in ("1,2", "2,3"):
        cli("run", "-m", "replay=t.csv", "strategy=grid", f"seed={seeds}")
    assert cli("ui", "--log-only").stdout == ""
    client, (sweep,), others = parents_and_children()
    jobs = [run for run in others if run.data.tags["mlflow.parentRunId"] == sweep.info.run_id]
    assert (sweep.data.metrics["jobs"], len(jobs), len(others)) == (3, 3, 3 + 3 * 2)
    job_names = {job.info.run_id: job.info.run_name for job in jobs}
    for case in (run for run in others if run not in jobs):
        assert case.info.run_name.endswith(job_names[case.data.tags["mlflow.parentRunId"]])
    assert {"time.png", "jobs.png", "report.html"} <= {one.path for one in client.list_artifacts(sweep.info.run_id)}
    view = read_view(client.get_experiment("1").tags["mlflow.sharedViewState.kexp"])
    listed = client.search_runs(["1"], view["searchFilter"], order_by=[f"{view['orderByKey']} DESC"])
    assert len(listed) == 4 and listed[0].info.run_id == sweep.info.run_id


def test_a_job_that_is_deleted_and_logged_again_has_each_case_once(cli):
    cli(*REPLAY, "budget.configs=4")
    client, (job,), _ = parents_and_children()
    client.delete_run(job.info.run_id)
    assert cli("ui", "--log-only", "run").stdout == "Logged run\n"
    _, (job,), cases = parents_and_children()
    assert len(cases) == 18 and {case.data.tags["mlflow.parentRunId"] for case in cases} == {job.info.run_id}


@pytest.mark.skipif(not find_spec("flask"), reason="mlflow-skinny has no UI")
def test_the_uis_page_gets_the_script_that_keeps_the_view_even_if_a_plain_page_is_cached():
    """test_browser.py has the script at work."""
    script = """
from mlflow.server import app as plain
from kexp.tracking.app import ADDITION, create_app
create_app()
client = plain.test_client()
again = client.get("/", headers={"If-None-Match": client.get("/").headers["ETag"]})
print(again.status_code, again.text.count(ADDITION), client.get("/health").text)
"""
    assert python(script, MLFLOW_DISABLE_TELEMETRY="true") == "200 1 OK\n"


def test_eight_processes_log_to_one_new_store():
    Path("one.csv").write_text("case.n,config.B,status,time_us\n1,1,ok,2\n1,2,ok,3\n")
    commands = [[*COMMAND, "run", "replay=one.csv", "strategy=grid", f"out={number}"] for number in range(8)]
    processes = [subprocess.Popen(words, env=environment(), stderr=subprocess.PIPE, text=True) for words in commands]
    assert [("MLflow" in process.communicate()[1], process.returncode) for process in processes] == [(False, 0)] * 8
    _, parents, children = parents_and_children()
    assert sorted(parent.info.run_name for parent in parents) == [f"{number} (replay)" for number in range(8)]
    assert len(children) == 8


def test_any_number_of_jobs_can_be_logged_in_the_background():
    tracker = Tracker(Store.from_environment())
    for number in range(3000):  # more answers than a pipe holds
        tracker.start_logging(Path(f"job_{number}"))
    assert tracker.experiment_id() == "1"
    tracker.stop()


def test_cases_on_two_axes_get_a_heat_map():
    kexp("run", f"replay={RECORDINGS / 'mla_128_heads.csv.gz'}", "strategy=random", "budget.configs=8")
    (picture,) = Path("outputs/mlartifacts").rglob("winners.png")
    assert picture.read_bytes().startswith(b"\x89PNG")


def test_an_unreachable_mlflow_costs_a_warning_and_the_run_is_logged_later(cli):
    with socket.socket() as reserved:  # bound and never listening, so connections to it are refused
        reserved.bind(("127.0.0.1", 0))
        done = kexp(*REPLAY, "budget.configs=8", MLFLOW_TRACKING_URI=f"http://127.0.0.1:{reserved.getsockname()[1]}")
    assert "kexp ui --log-only run" in done.stderr
    assert len(table("run")["entries"]) == 18
    assert [cli("ui", "--log-only", "run").stdout for _ in range(2)] == ["Logged run\n", ""]
    assert len(parents_and_children()[1]) == 1


@pytest.mark.skipif(not find_spec("flask"), reason="mlflow-skinny has no UI")
def test_the_ui_serves_the_runs_takes_more_without_duplicates_and_stops_with_kexp():
    kexp(*REPLAY[:-1], "budget.configs=8", QUIET)
    with subprocess.Popen([*COMMAND, "ui", "--port", "0"], stdout=subprocess.PIPE, text=True, env=environment()) as ui:
        try:
            link = next(line for line in ui.stdout if "http" in line)
            server, experiment = re.search(r"(http://127.0.0.1:\d+)/#/experiments/(\d+)/runs\?", link).groups()
            answer = urllib.request.urlopen(
                f"{server}/api/2.0/mlflow/experiments/get?experiment_id={experiment}"
            ).read()
            Path("one.csv").write_text("case.n,config.B,status,time_us\n1,1,ok,2\n1,2,ok,1\n")
            for budget in (1, 2):
                done = kexp("run", "replay=one.csv", f"budget.configs={budget}", MLFLOW_TRACKING_URI=server)
                assert "MLflow" not in done.stderr
        finally:
            ui.send_signal(signal.SIGINT)
    assert b"kexp" in answer
    assert ui.returncode == 0
    assert list(map(len, parents_and_children()[1:])) == [2, 18 + 1]
    assert {path.name for path in Path().iterdir()} == {"outputs", "one.csv"}
    assert not wait_for_no_process_in(Path.cwd())
