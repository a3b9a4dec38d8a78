"""What the check of a server's answers says of harmless changes, of lossy ones and of a planted fault, seed by seed.

All the servers of answer_check.yaml start at once, and are then checked one at a time. Further words are those of
`kexp run`, and the first may name another experiment.
"""

import argparse
import asyncio
from dataclasses import replace
from pathlib import Path

from serving_proof import experiment_of

from kexp.bench.serving.check import AnswerCheck
from kexp.bench.serving.requests import make_requests
from kexp.bench.serving.server import Failure
from kexp.bench.serving.server_run import ServerRun, Traffic
from kexp.core.experiment import Experiment
from kexp.core.point import Point
from kexp.hardware.detect import visible_gpus


async def compare(experiment: Experiment, folder: Path, seeds: list[int]) -> None:
    today, traffic = experiment.space.default, Traffic(make_requests(experiment.serving.workload, True, 0))
    changes = ((name, value) for name, values in experiment.space.knobs.items() for value in values[1:])
    configs = {"today": today} | {f"{name}={value}": Point(today | {name: value}) for name, value in changes}
    servers = {name: ServerRun(experiment, one, traffic, folder, visible_gpus()[:1]) for name, one in configs.items()}
    try:
        starts = await asyncio.gather(*(server.start() for server in servers.values()), return_exceptions=True)
        failures = {name: error for name, error in zip(servers, starts, strict=True) if error}
        for name, error in failures.items():
            print(f"{name} did not start: {error!r}")
        for seed in seeds:
            check = AnswerCheck(replace(experiment, seed=seed), traffic.requests, folder / f"seed_{seed}")
            for name in (name for name in servers if name not in failures):
                try:
                    record, _, fault = await check.judge(configs[name], servers[name].client)
                    print(f"seed {seed} {name:24} {describe(record, fault)}", flush=True)
                except Failure as failure:
                    print(f"seed {seed} {name:24} {failure.status}: {failure.reason}", flush=True)
    finally:
        await asyncio.gather(*(asyncio.to_thread(server.stop) for server in servers.values()))


def describe(record: dict, fault: str | None) -> str:
    if "tokens" not in record:
        return f"wrong: {fault}" if fault else f"not checked: {record['unchecked']}"
    verdict = "wrong" if fault else "changed" if record["changed"] else "ok"
    figures = f"mismatch {record['token_mismatch']:6.2%}  gap {record['logprob_gap']:.4f}"
    figures += f"  noise {record['noise']:.4f}  limit {record['limit']:.4f}"
    work = f"{record['tokens']:,} tokens of {record['prompts']} prompts up to {record['longest']:,}"
    return f"{verdict:8} {figures}  {work}  {record['seconds']} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--to", type=Path, default=Path("outputs/answer_check"), help="a new folder, for the logs")
    options = parser.parse_intermixed_args()
    words = options.words
    if not words or "=" in words[0]:
        words = [str(Path(__file__).with_suffix(".yaml")), *words]
    experiment = experiment_of([*words, f"out={options.to}"])
    options.to.mkdir(parents=True)  # in an old one, the check would take up the answers of earlier servers
    asyncio.run(compare(experiment, options.to, options.seeds))


if __name__ == "__main__":
    main()
