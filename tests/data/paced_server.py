"""An OpenAI-compatible server with known delays, and with each fault on request. It is lean, so that they stay true.

usage: paced_server.py PORT [FIRST_MS GAP_MS] [--mode MODE] [--api-key KEY]

A request with `state_times` is answered at once, and each token's text is the seconds after which it was due.
"""

import argparse
import asyncio
import json
import os
import re
import signal
import subprocess
import sys
import time

parser = argparse.ArgumentParser()
parser.add_argument("port", type=int)
parser.add_argument("first_ms", type=float, nargs="?", default=5)
parser.add_argument("gap_ms", type=float, nargs="?", default=1)
parser.add_argument("--mode", default="plain")
parser.add_argument("--api-key")
given = parser.parse_args()
HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
in_flight = served = 0


def chunk(event):
    data = f"data: {json.dumps(event)}\n\n".encode()
    return b"%x\r\n%s\r\n" % (len(data), data)


TOKEN = chunk({"choices": [{"text": "" if given.mode == "blank" else "a"}]})
# How slow each mode is, given the number of requests before this one.
SLOWNESS = {
    "slow": lambda _: 4,
    "eager": lambda _: 0.2,
    "cold": lambda before: 60 if before < 8 else 25 if before < 14 else 1,
    "stall": lambda before: 60 if 14 <= before < 20 else 1,
}
STEP_PACE = {1024: 0.5, 2048: 0.1, 512: 2}


class Connection(asyncio.Protocol):
    def connection_made(self, transport):
        self.transport, self.received = transport, b""

    def data_received(self, data):
        self.received += data
        head, whole, body = self.received.partition(b"\r\n\r\n")
        length = re.search(rb"content-length: (\d+)", head, re.I)
        if whole and len(body) >= int(length[1] if length else 0):
            self.received = b""
            if (
                body
                and given.api_key
                and (given.mode == "ungrateful" or f"Bearer {given.api_key}".encode() not in head)
            ):
                said = f"the key is {given.api_key}".encode()
                self.transport.write(b"HTTP/1.1 401 No\r\nContent-Length: %d\r\n\r\n%s" % (len(said), said))
            elif body and len(json.loads(body).get("prompt", "")) > int(os.environ.get("LONGEST_PROMPT", 10**9)):
                self.transport.write(b"HTTP/1.1 400 Too long\r\nContent-Length: 0\r\n\r\n")
            elif body:
                self.complete(json.loads(body))
            else:
                self.transport.write(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")

    def complete(self, request):
        global in_flight, served
        in_flight += 1
        if "PROMPTS" in os.environ:
            with open(os.environ["PROMPTS"], "a") as file:  # noqa: PTH123
                print(json.dumps([os.getpid(), request["prompt"], request.get("model")]), file=file)
        if given.mode == "abort" or (given.mode == "fragile" and in_flight > 2):
            os.abort()
        slowness, served = SLOWNESS.get(given.mode, lambda _: 1)(served), served + 1
        if "KEXP_LIMITS" in os.environ:  # as mock_vllm.py does with the flag
            with open(os.environ["KEXP_LIMITS"]) as file:  # noqa: PTH123
                slowness *= STEP_PACE.get(json.load(file).get("max_num_scheduled_tokens"), 1)
        first_ms = given.first_ms * (80 if given.mode == "eager" else slowness)
        self.transport.write(HEAD)
        request["max_tokens"] = {"curt": 1, "brief": 3}.get(given.mode, request["max_tokens"])
        if request.get("state_times"):
            for sent in range(request["max_tokens"]):
                due_s = (first_ms + sent * given.gap_ms * slowness) / 1e3
                self.transport.write(chunk({"choices": [{"text": f"{due_s} "}]}))
            self.finish(request["max_tokens"], request)
        elif given.mode == "ping":
            self.ping()
        elif given.mode != "hang":
            self.send_at(asyncio.get_running_loop().time() + first_ms / 1e3, given.gap_ms * slowness / 1e3, 0, request)

    def ping(self):
        self.transport.write(b"8\r\n: ping\n\n\r\n")
        asyncio.get_running_loop().call_later(0.05, self.ping)

    def send_at(self, moment, gap_s, sent, request):
        asyncio.get_running_loop().call_at(moment, self.send, moment, gap_s, sent, request)

    def send(self, moment, gap_s, sent, request):
        tokens = 2 if given.mode == "pairs" else 1
        self.transport.write(TOKEN)
        if given.mode == "drop":
            self.transport.close()
        elif (sent := sent + tokens) < request["max_tokens"]:
            self.send_at(moment + tokens * gap_s, gap_s, sent, request)
        else:
            self.finish(sent, request)

    def finish(self, sent, request):
        global in_flight
        in_flight -= 1
        usage = {"completion_tokens": sent, "prompt_tokens": len(request["prompt"])}
        self.transport.write(chunk({"choices": [], "usage": usage}) + b"0\r\n\r\n")


async def main():
    if given.api_key:  # as real servers do, it logs its arguments, and here its environment too
        print("WARNING", sys.argv, {name: value for name, value in os.environ.items() if "TEST" in name})
        with open(os.environ["RECEIVED"], "w") as file:  # noqa: PTH123
            json.dump({"argv": sys.argv, **os.environ}, file)
    if given.mode == "refuse":
        sys.exit("ValueError: no such back end")
    if given.mode == "memory":
        sys.exit("torch.OutOfMemoryError: CUDA out of memory")
    if given.mode == "buried":
        print(
            "(Core pid=7) ERROR 01-01 10:00:00 [core.py:1] ValueError: 3 GiB is more than the available KV cache memory"
        )
        print(*(f"  File {number}" for number in range(900)), sep="\n")
        sys.exit("RuntimeError: Engine core initialization failed. See root cause above.")
    if given.mode == "grumble":
        for rank in range(2):
            print(f"(Worker pid={rank}) WARNING 01-01 10:00:0{rank} [moe.py:9] Using default MoE config.")
    if given.mode == "family":
        worker = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
        signal.signal(signal.SIGTERM, lambda *_: (time.sleep(0.3), sys.exit(f"my worker's status is {worker.poll()}")))
    if given.mode == "daemon":
        code = "import signal, time; signal.signal(signal.SIGHUP, signal.SIG_IGN); time.sleep(600)"
        subprocess.Popen([sys.executable, "-c", code], start_new_session=True)
    if os.listdir(os.environ.get("TABLES", ".")) == ["table.json"]:  # noqa: PTH208
        print("Using", os.environ["TABLES"])
    if not given.mode.startswith("mute"):
        await asyncio.get_running_loop().create_server(Connection, "127.0.0.1", given.port, backlog=4096)
    await asyncio.Event().wait()


asyncio.run(main())
