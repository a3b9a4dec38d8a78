"""A real Slurm cluster of two nodes on this machine, for the length of one command. It needs root.

    unshare --net python slurm.py FOLDER COMMAND ...

The network namespace has loopback alone, so the daemons can neither be reached nor meet another cluster.
"""

import os
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

NODES = {"one": ("h100", 7001), "two": ("h200", 7002)}
SETTINGS = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
SlurmdSpoolDir={folder}/%n
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
PartitionName=all Nodes=ALL Default=YES
"""


def configure(folder):
    host = socket.gethostname().partition(".")[0]
    nodes = [
        f"NodeName={name} NodeHostname={host} NodeAddr=127.0.0.1 Port={port} CPUs=1 Features={card}\n"
        for name, (card, port) in NODES.items()
    ]
    (folder / "slurm.conf").write_text(SETTINGS.format(host=host, folder=folder) + "".join(nodes))
    (folder / "munge.key").write_bytes(os.urandom(128))
    (folder / "munge.key").chmod(0o600)
    os.environ["SLURM_CONF"] = str(folder / "slurm.conf")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    subprocess.run(["ip", "address", "add", "127.0.0.2/8", "dev", "lo"], check=True)  # or address look-ups fail


def daemons(folder):
    files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
    yield ["munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files]
    yield ["slurmctld", "-D"]
    yield from (["slurmd", "-D", "-N", name] for name in NODES)


def idle_nodes():
    return subprocess.run(["sinfo", "-hNt", "idle", "-o", "%T"], capture_output=True, text=True).stdout.count("idle\n")


def main(folder, *command):
    (folder := Path(folder).absolute()).mkdir()
    configure(folder)
    with ExitStack() as stack, (folder / "log").open("w") as log:
        for words in daemons(folder):
            daemon = stack.enter_context(subprocess.Popen(words, stdout=log, stderr=log))
            stack.callback(daemon.terminate)
            time.sleep(0.5)
        deadline = time.monotonic() + 60
        while idle_nodes() < len(NODES):
            assert time.monotonic() < deadline, (folder / "log").read_text()
            time.sleep(0.5)
        return subprocess.run(command).returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
