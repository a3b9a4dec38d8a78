"""MLflow in a process of its own: it takes seconds to import and to open, which can pass while the job runs."""

import atexit
import os
import shlex
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from kexp.core import events
from kexp.core.errors import KexpError
from kexp.core.layout import DEFAULT_FOLDER
from kexp.core.processes import HelperProcess

PATIENCE_S = 300
SQLITE = "sqlite:///"
# For every process that imports MLflow. The user's own settings win.
ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_LOGGING_LEVEL": "ERROR",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",  # by default it retries a dead server for minutes
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",  # saves the UI 3 GB
}


class Store(NamedTuple):
    uri: str
    experiment: str

    @classmethod
    def from_environment(cls) -> "Store":
        uri = os.environ.get("MLFLOW_TRACKING_URI") or f"{SQLITE}{(DEFAULT_FOLDER / 'mlflow.db').absolute()}"
        return cls(uri, os.environ.get("MLFLOW_EXPERIMENT_NAME") or "kexp")

    @property
    def file(self) -> Path | None:
        return Path(self.uri.removeprefix(SQLITE)).absolute() if self.uri.startswith(SQLITE) else None

    @property
    def is_served(self) -> bool:
        return self.uri.startswith(("http://", "https://"))

    @property
    def shown(self) -> str:
        """The store's address without any password."""
        scheme, _, rest = self.uri.partition("://")
        return str(self.file) if self.file else f"{scheme}://{rest.rpartition('@')[2]}" if rest else self.uri


def mlflow_environment() -> dict[str, str]:
    caches = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))  # noqa: PTH111  (never raises)
    plotting = {"MPLCONFIGDIR": str(caches / "matplotlib")}  # or Matplotlib makes a folder under ~/.config too
    return {name: os.environ.get(name, value) for name, value in (ENVIRONMENT | plotting).items()}


class Tracker:
    def __init__(self, store: Store) -> None:
        self.store = store
        self._helper = HelperProcess("kexp.tracking.process", mlflow_environment())
        self._helper.connection.send(store)
        self._unread = 0
        atexit.register(self.stop)

    def log(self, folder: Path, leave_report: bool = False) -> bool:
        """Brings the store up to date with a run's or a batch's folder. Returns whether there was anything new."""
        return bool(self._call("log", folder.absolute(), leave_report))

    def start_on(self, folder: Path) -> None:
        """Logs the cases of a nearly finished job in the background. `log` finishes that, and reports any trouble."""
        self._post("log_ahead", folder.absolute())

    def start_logging(self, folder: Path) -> None:
        """Logs a finished job in the background. The `log` of its batch reports any trouble."""
        self._post("log", folder.absolute(), False)

    def experiment_id(self) -> str:
        return str(self._call("experiment_id"))

    def stop(self) -> None:
        self._helper.stop()

    def _post(self, *request: object) -> None:
        connection = self._helper.connection
        with suppress(EOFError, OSError):
            while self._unread and connection.poll():  # with both pipes full, each process would wait for the other
                connection.recv()
                self._unread -= 1
            connection.send(request)
            self._unread += 1

    def _call(self, *request: object) -> Any:
        connection = self._helper.connection
        try:
            connection.send(request)
            answers, self._unread = self._unread + 1, 0
            for _ in range(answers):
                if not connection.poll(PATIENCE_S):
                    self.stop()
                    raise TimeoutError(f"no answer in {PATIENCE_S} s")
                problem, value = connection.recv()
        except (EOFError, OSError) as error:
            problem, value = str(error) or "its process died", None
        if problem:
            raise KexpError(f"MLflow at {self.store.shown} failed: {problem}")
        return value


_tracker_for = cache(Tracker)


def start_tracker() -> Tracker:
    """Returns the one tracker that all the jobs of a command share. The first call starts it, and does not wait."""
    return _tracker_for(Store.from_environment())


def track_in_background(folder: Path) -> None:
    """Logs a finished job while other work goes on, if this process is the one that will log their batch.

    A remote store is left for the end: one that does not answer would cost its time limit once for each job.
    """
    if _tracker_for.cache_info().currsize and start_tracker().store.file:
        start_tracker().start_logging(folder)


def track(folder: Path) -> None:
    """Logs what a command has just written, and leaves its report.html there. A failure costs only a warning."""
    try:
        start_tracker().log(folder, leave_report=True)
    except KexpError as error:
        events.warning(f"{error}\nNothing is lost. To log it later: kexp ui --log-only {shlex.quote(str(folder))}")
