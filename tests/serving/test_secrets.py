"""Tokens and keys reach the server, and no record."""

import base64
import json
import os
import re
import subprocess
from importlib.util import find_spec
from pathlib import Path

import pytest
from helpers import DATA, MIXTRAL, ON_CPU, QUIET, kexp, table, trials, write_yaml

from kexp.core import secrets

TOKEN, KEY, PASSWORD, INHERITED = "hf_SECRET_from_env", "sk-SECRET_in_args", "SECRET pass'word", "SECRET_inherited"


@pytest.fixture(autouse=True)
def environment(monkeypatch, tmp_path_factory):
    """Returns the file in which the server notes what it was given."""
    before = dict(os.environ)
    received = tmp_path_factory.mktemp("server") / "received.json"
    os.environ.update(TEST_SOURCE=TOKEN, TEST_INHERITED_TOKEN=INHERITED, RECEIVED=str(received))
    yield received
    os.environ.clear()
    os.environ.update(before)


def new_shell():
    for name in [name for name in os.environ if name.startswith("KEXP_") and name.endswith(("KEY", "PASSWORD"))]:
        del os.environ[name]


def experiment(modes=("plain",), **engine):
    engine = {
        "command": ["{python}", str(DATA / "paced_server.py"), "{port}"],
        "env": {"TEST_HF_TOKEN": "${oc.env:TEST_SOURCE}"},
        "args": ["--api-key", KEY],
        "knobs": {"mode": {"flag": "--mode"}},
    } | engine
    workload = {"samples": 2, "input_len": 8, "output_len": 2, "warmup": 0}
    space = {"knobs": {"mode": list(modes)}}
    return write_yaml("own.yaml", engine=engine, workload=workload, space=space, hardware="cpu", timing={"rounds": 1})


def leaks():
    """The files, other than the user's own, that have a secret in their name, their content or a download."""
    found = []
    for path in (path for path in Path().rglob("*") if path.is_file() and path.name != "own.yaml"):
        data = path.read_bytes()
        downloads = map(base64.b64decode, re.findall(rb";base64,([\w+/=]+)", data))
        found += [path for content in (bytes(path), data, *downloads) if b"SECRET" in content]
    return found


def test_secrets_reach_the_server_and_no_record(cli, environment):
    words = ("run", experiment(["plain", "ungrateful"]), f'engine.env.TEST_PASSWORD="{PASSWORD}"')
    said = [cli(*words, *more) for more in ([], ["dry_run=true"], ["--cfg", "job"], ["--cfg", "all"], ["--info"])]
    said.append(cli(*words, "--cfg", "job", "--resolve"))
    (run,) = (path.parent for path in Path("outputs").glob("*/run.json"))
    received = json.loads(environment.read_text())
    assert (received["TEST_HF_TOKEN"], received["TEST_PASSWORD"], KEY in received["argv"]) == (TOKEN, PASSWORD, True)
    found = {trial["config"]["mode"]: trial for trial in trials(run)}
    assert found["plain"]["status"] == "ok" and "401: the key is ***" in found["ungrateful"]["error"]
    assert Path("outputs/mlflow.db").exists() and (run / "report.html").exists()
    assert "'TEST_HF_TOKEN': '***'" in next(run.glob("servers/*/server.log")).read_text()
    assert "SECRET" not in "".join(done.stdout + done.stderr for done in said)
    assert leaks() == []


def test_a_run_resumes_with_new_secrets_and_reruns_with_none_of_its_own(cli, environment):
    modes = ["plain", "slow"]
    cli("run", experiment(modes), QUIET, "out=run")
    new_shell()
    os.environ["TEST_SOURCE"] = "hf_SECRET_renewed"
    assert "Resuming" in cli("run", experiment(modes, args=["--api-key", "sk-SECRET_renewed"]), QUIET, "out=run").stderr

    new_shell()
    cli("run", "run/experiment.yaml", "out=again")
    assert [trial["status"] for trial in trials("again")] == ["ok", "ok"]
    assert table("again")["provenance"]["server_hash"] == table("run")["provenance"]["server_hash"]
    assert json.loads(environment.read_text())["TEST_HF_TOKEN"] == "hf_SECRET_renewed"
    del os.environ["TEST_SOURCE"]
    assert "TEST_SOURCE" in cli("run", "run/experiment.yaml", "out=third", expect=2).stderr
    assert leaks() == []


def test_a_setting_from_the_environment_is_still_part_of_the_identity():
    def identity(value):
        os.environ["TEST_BACKEND"] = value
        engine = secrets.conceal_resolved({"engine": {"env": {"BACKEND": value}}}, ["TEST_BACKEND"])["engine"]
        return engine["env"]["BACKEND"], secrets.for_identity(engine)["env"]["BACKEND"]

    assert identity("FLASH_ATTN") == ("FLASH_ATTN", "FLASH_ATTN")
    assert identity("could_be_a_t0ken") == ("${oc.env:TEST_BACKEND}", "could_be_a_t0ken")


@pytest.mark.parametrize(
    "word",
    [
        "engine.args=[--api-key,SECRET]",
        'engine.args=["--hf-token", "SECRET, with spaces"]',
        "engine.args=['--api-key=SECRET']",
        "engine.args=[--api-key,first-SECRET-key,second-SECRET-key]",
        "engine.args=[--api-key,SECRET1,SECRET2,team/SECRET$3]",
        "engine.command=[sh,-c,'vllm serve m --api-key SECRET1 SECRET2 2>&1']",
        "engine.env.MY_HF_TOKEN_READ=long-SECRET-value",
        "engine.env.OTEL_EXPORTER_OTLP_HEADERS=x-team=SECRET",
        "+engine.env.HF_TOKEN=SECRET",
        "engine.env={AWS_ACCESS_KEY: /SECRET+x=, LEVEL: 1}",
        "engine.env.WANDB_KEY=0123456789SECRET",
        "engine.env.HTTPS_PROXY='http://me:SECRET@proxy:80'",
        "engine.command=[sh,-c,'HF_TOKEN=SECRET serve --password SECRET2 {port}']",
        """engine.args=[--headers,'{"Authorization": "Bearer SECRET"}']""",
        "engine.args=[--login,hf_SECRETabcdefghijklmnopqrstuvwxyz01]",
        f"engine.args=[--expanded-by-the-shell,{INHERITED}]",
        "--api-key=SECRET",
        "engine.env.AZURE_STORAGE_KEY=abcdSECRET/ijkl+MNOPqrstuvwx==",
        "engine.env.STORE='AccountName=a;AccountKey=abcdSECRET/ijklMNOPqrst==;EndpointSuffix=x'",
        "engine.env.DSN='Server=a;PWD=SECRET;SECRET;Database=b'",
        "engine.env.REPO='https://0123456789SECRET@localhost/r.git'",
        "engine.env.REPO='https://0123456789SECRET:x-oauth-basic@localhost/r.git'",
        "engine.env.BLOB='https://localhost/b?sv=1&sig=SECRET%2F'",
        "engine.env.DB_PWD=SECRET",
        "engine.args=[--header,'Authorization: Token SECRET']",
        "engine.args=[--api-keys,first-SECRET-key,second/SECRET+key]",
    ],
)
def test_each_way_to_write_a_secret_is_concealed_and_revealed(word):
    (concealed,) = secrets.conceal_overrides([word])
    assert "SECRET" not in secrets.REFERENCE.sub("", concealed) and secrets.reveal(concealed) == word
    assert secrets.conceal_overrides([concealed]) == [concealed]


def test_each_way_to_write_a_secret_in_a_file_is_concealed():
    args = ["--api-key", "SECRET", "another-SECRET-key", "--hf-token=SECRET", "--extra", {"access_token": "SECRET"}]
    content = {"engine": {"args": [*args, "--password", 123456], "request": {"api_key": "SECRET"}}}
    secrets.conceal_file(content)
    assert not re.search("SECRET|123456", str(content))
    assert secrets.reveal(content["engine"]["args"]) == [*args, "--password", "123456"]


@pytest.mark.parametrize(
    "word",
    [
        "engine.args=[--max-num-batched-tokens,8192,--tokenizer,my-tokenizer,--ssl-keyfile,server.key]",
        "engine.args=[--hf-token,--enforce-eager,--eos-token,END,--api-key-file,keys.txt]",
        "engine.env={TOKENIZERS_PARALLELISM: false, QUANT_PER_TOKEN: dynamic, USE_TOKEN: 1, SORT_KEY: length}",
        "engine.env.HF_TOKEN=${oc.env:MINE}",
        "engine.args=[--revision,0123456789abcdef0123456789abcdef01234567]",
        "engine.knobs.key={flag: --api-key, env: NAME}",
        "engine.knobs.key={flag:--api-key,env:NAME}",
        "kernel.token=first",
        "engine.env={CACHE_KEY: Qwen/Qwen3-30B-A3B, REPO: 'ssh://git@localhost/r.git'}",
    ],
)
def test_settings_are_not_taken_for_secrets(word):
    assert secrets.conceal_overrides([word]) == [word]


@pytest.mark.parametrize(
    ("value", "is_concealed"),
    [
        ("abcd/efgh+ijklmnopqrstuvwx", True),
        ("aB3dEf/hIjKlm0Pqr/tuvWxyz0123456789abcde", True),
        ("p@ssw0rd!of#mine", True),
        ("HuggingFaceTB/SmolLM2", False),
        ("meta-llama/Llama-3.1-8B-Instruct", False),
        ("/mnt/Models/Llama3/checkpoints/final", False),
    ],
)
def test_base64_from_the_environment_is_concealed_and_a_model_or_a_path_is_not(value, is_concealed):
    os.environ["TEST_LOGIN"] = value
    engine = secrets.conceal_resolved({"engine": {"args": ["--login", value]}}, ["TEST_LOGIN"])["engine"]
    assert engine["args"][1] == ("${oc.env:TEST_LOGIN}" if is_concealed else value)


def test_keys_in_base64_and_inside_longer_values_reach_no_record(cli, environment):
    os.environ["TEST_SOURCE"] = "abcdSECRET/ijklMNOP+qrstuvwx"
    env = {
        "TEST_STORE_LOGIN": "${oc.env:TEST_SOURCE}",
        "TEST_STORAGE_KEY": "efghSECRET/ijkl+MNOPqrstuvwx==",
        "TEST_STORE": "AccountName=a;AccountKey=ijklSECRETijklMNOPqrst==;EndpointSuffix=x",
        "TEST_REPO": "https://0123456789SECRET@localhost/r.git",
        "TEST_DB_PWD": "SECRET_of_db",
    }
    args = ["--header", "Authorization: Token SECRET_header", "--api-keys", "SECRET_1", "SECRET_2"]
    server = f"{DATA / 'paced_server.py'} {{port}} --api-key {KEY}"
    echoing = ["sh", "-c", f'echo "$@"; exec "$0" {server}', "{python}"]
    done = cli("run", experiment(command=echoing, env=env | {"VLLM_API_KEY": KEY}, args=args), "out=run")
    received = json.loads(environment.read_text())
    assert received["TEST_STORE"] == env["TEST_STORE"]
    assert "\n--header Authorization: Token *** --api-keys *** ***" in next(Path().rglob("server.log")).read_text()
    assert Path("outputs/mlflow.db").exists() and "SECRET" not in done.stdout + done.stderr and leaks() == []


@pytest.mark.parametrize(
    ("name", "content", "holds_one"),
    [
        ("settings.yaml", "api_key: abcdefgh", True),
        ("settings.json", '{"db": {"password": "abc"}}', True),
        ("remotes.txt", "https://0123456789abcdef@localhost/r.git", True),
        ("id_rsa", "-----BEGIN RSA PRIVATE KEY-----", True),
        ("login.h", 'const char* token = "abcdefgh";', True),
        ("moe.cu", "int token = blockIdx.x;", False),
        ("config.json", '{"eos_token": "</s>", "sort_key": "length"}', False),
    ],
)
def test_which_files_may_hold_a_secret(name, content, holds_one):
    assert secrets.may_hold_secret(name, content.encode()) == holds_one


def test_errors_quote_no_secret(cli):
    for word in ("engine.args=[--api-key,SECRET", "engine.args=--api-key SECRET"):
        assert "SECRET" not in cli("run", experiment(), word, expect=2).stderr


def test_a_printed_command_takes_its_secrets_from_the_shell():
    line = f"printf %s {secrets.shell_word('--key=${oc.env:TEST_SOURCE} $HOME')}"
    assert subprocess.run(line, shell=True, capture_output=True, text=True).stdout == f"--key={TOKEN} $HOME"
    assert subprocess.run(line, shell=True, capture_output=True, env={}).returncode != 0


def test_a_kernel_gets_a_token_from_the_environment_and_no_record_does(cli):
    code = "import torch\ndef inputs(login): return (torch.ones(len(login)),)\n"
    Path("own.py").write_text(code + "def reference(x): return x\ndef run(x): return x * (len(x) == 16)\n")
    write_yaml("own.yaml", kernel={"source": "own.py", "login": "${oc.env:TEST_INHERITED_TOKEN}"})
    assert "SECRET" not in kexp("run", "own.yaml", *ON_CPU, "out=run").stdout
    assert [trial["status"] for trial in trials("run")] == ["ok"] and leaks() == []


TALKATIVE = """
import os, torch
from pathlib import Path
Path(__file__).with_name("settings.yaml").read_text()
def inputs(login, pin, n, login_file):
    print("fetching with", login, pin)
    os.system("echo a program has $TEST_INHERITED_TOKEN")
    if n == 0: raise ValueError(f"refused {login} {pin}")
    return (torch.ones(n),)
def reference(x): return x
def run(x, k, login, pin):
    if k == 1: raise RuntimeError(f"401 for {pin} at /w?token={login}")
    if k == 2: raise RuntimeError("." * 214 + login)  # the line is cut inside the token
    if k == 3: os.write(2, f"last words {login}".encode()), os._exit(1)
    return x.clone()
"""


def test_what_a_kernel_prints_raises_or_reads_leaves_no_secret_in_a_record(tmp_path_factory):
    os.environ.update(TEST_HF_TOKEN="SECRET_of_the_kernel", TEST_PASSWORD="SECRET7")
    source = tmp_path_factory.mktemp("kernel") / "own.py"
    source.write_text(TALKATIVE)
    for name in ("settings.yaml", "login.yaml"):
        source.with_name(name).write_text("api_key: SECRET_in_a_file")
    kernel = {"source": str(source), "login": "${oc.env:TEST_HF_TOKEN}", "pin": "${oc.env:TEST_PASSWORD}"}
    kernel["login_file"] = str(source.with_name("login.yaml"))
    write_yaml("own.yaml", kernel=kernel, cases={"n": 4}, space={"knobs": {"k": [0, 1, 2, 3]}}, hardware="cpu")
    done = kexp("run", "own.yaml", "timing.rounds=1", "out=run")
    refused = kexp("run", "own.yaml", "cases.n=0", "out=refused", expect=2)
    errors = {trial["config"]["k"]: trial.get("error") for trial in trials("run")}
    assert errors[1].endswith(": RuntimeError: 401 for *** at /w?token=***") and "refused *** ***" in refused.stderr
    log = Path("run/worker.log").read_text()
    assert "fetching with *** ***" in log and "a program has ***" in log and "last words ***" in log
    assert "SECRET" not in done.stdout + done.stderr + refused.stdout + refused.stderr
    assert Path("outputs/mlflow.db").exists() and leaks() == []


@pytest.mark.skipif(not find_spec("submitit"), reason="needs kexp[slurm]")
def test_a_launchers_files_have_no_secret(cli, environment, monkeypatch):
    sweep = ("run", "-m", experiment(), QUIET, "hydra.job.env_copy=[TEST_INHERITED_TOKEN]")
    cli(*sweep, "hydra/launcher=submitit_local", "engine.env.TEST_PASSWORD=SECRET_typed")
    assert json.loads(environment.read_text())["TEST_PASSWORD"] == "SECRET_typed"
    assert list(Path().rglob("multirun.yaml")) and list(Path().rglob("*.pkl")) and leaks() == []

    Path("sbatch").write_text("#!/bin/sh\nexit 1\n")
    for name in ("sbatch", "srun"):
        Path(name).touch()
        Path(name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path.cwd()}:{os.environ['PATH']}")
    setup = 'hydra.launcher.setup=["export A_TOKEN=SECRET_a", "export B=${oc.env:TEST_INHERITED_TOKEN}"]'
    assert (
        "refused"
        in cli("run", "-m", f"replay={MIXTRAL}", QUIET, "hydra/launcher=submitit_slurm", setup, expect=2).stderr
    )
    (script,) = (path.read_text() for path in Path().rglob("*.sh") if "#SBATCH" in path.read_text())
    assert "export A_TOKEN=$KEXP_A_TOKEN\nexport B=$TEST_INHERITED_TOKEN\n" in script and leaks() == []


def test_every_key_of_a_vllm_command_is_concealed_and_the_next_argument_of_another_program_is_not():
    keys = ["--api-key", "SECRET1", "SECRET2", "team/SECRET", "pa$$=SECRET"]
    concealed = secrets.conceal_command(["vllm", "serve", "m", *keys, "--dtype", "half"])
    assert "SECRET" not in str(concealed) and secrets.reveal(concealed)[3:] == [*keys, "--dtype", "half"]
    assert secrets.conceal_command(["./serve", "--api-key", "SECRET", "small"])[-1] == "small"


@pytest.mark.parametrize("value", ["svc:SECRETpassword", "x9$Lq2?vB7(SECRET"])
def test_a_long_word_from_the_environment_is_concealed_whatever_its_punctuation(value):
    os.environ["LOGIN"] = value
    assert "SECRET" not in str(secrets.conceal_resolved({"engine": {"env": {"ANY": value}}}, ["LOGIN"]))


@pytest.mark.parametrize("flags", ["-O3", "-cc.mode=3", "-cc.mode max-autotune"])
def test_a_short_flag_after_a_key_is_no_key(flags):
    assert secrets.conceal_command(f"vllm serve m --api-key SECRET {flags}".split())[5:] == flags.split()


@pytest.mark.parametrize(
    ("logged", "kept"),
    [
        (
            "{'api_key': ['open] sesame', 'b'], 'port': 80}",
            "{'api_key': ***, 'port': 80}",
        ),
        ("ServerArgs(api_key='sesame', admin_api_key=None)", "ServerArgs(api_key=***, admin_api_key=None)"),
        ("+ export VLLM_API_KEY=sesame-1234", "+ export VLLM_API_KEY=***"),
        ("+ exec vllm serve m --api-key sesame-1234 --port 80", "+ exec vllm serve m --api-key *** --port 80"),
        ('{"api_key":"sesame"} api_key = "sesame"', '{"api_key":***} api_key = ***'),
        ("--api-key sesame-111 sesame-222 --port 80", "--api-key *** --port 80"),
        ('{"hf_token": "sesame"}', '{"hf_token": ***}'),
        *(
            (line, line)
            for line in (
                "Client(api_key=settings.key)",
                "error: --api-key needs a value",
                "eos_token='</s>'",
                'HF_TOKEN="${A:?}"',
            )
        ),
    ],
)
def test_a_secret_that_only_a_wrapper_script_knows_is_masked_by_its_name(logged, kept):
    assert secrets.masker(None)(logged) == kept


@pytest.mark.parametrize("secret", ["p4ss(word)tail-xyz", "correct horse battery staple", "it's-a-long-secret"])
def test_a_known_secret_inside_a_named_value_is_masked_whole(secret, monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", secret)
    assert secrets.masker(None)(f"password=user1:{secret} api_key='Token {secret}'") == "password=*** api_key=***"
