import json
import pickle
import random
import warnings
from pathlib import Path

import numpy as np
import pytest

import kexp
from kexp.tables.table import CACHE_SIZE


def write(entries, path="table.json", rules=None, **more):
    axes = [{"name": name, "rule": (rules or {}).get(name, "nearest")} for name in entries[0][0]]
    rows = [{"case": case, "config": config} for case, config in entries]
    empty = {"provenance": {}, "constraints": [], "context": {}, "default": None}
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(json.dumps({"format": 1, "axes": axes, "entries": rows, **empty, **more}))
    return path


def by_size(*sizes):
    return [({"n": size}, {"B": size}) for size in sizes]


@pytest.mark.parametrize(
    ("rule", "asked", "key"),
    [("nearest", 12, 8), ("nearest", 13, 16), ("nearest", 999, 16), ("round_up", 9, 16), ("exact", 8, 8)],
)
def test_rules(rule, asked, key):
    match = kexp.load_table(write(by_size(16, 8), rules={"n": rule})).lookup(n=np.int64(asked))
    assert match == ({"n": key}, {"B": key}, "exact" if asked == key else "nearest")


@pytest.mark.parametrize("seed", range(5))
def test_axis_by_axis_and_never_against_a_constraint(seed):
    rng = random.Random(seed)
    cases = {(rng.choice("xy"), rng.randint(1, 6), rng.randint(1, 30)): rng.randint(1, 30) for _ in range(25)}
    entries = [({"kind": kind, "a": a, "b": b}, {"B": B}) for (kind, a, b), B in cases.items()]
    table = kexp.load_table(write(entries, constraints=["B + slack >= b"], context={"slack": 1}))
    for kind, a, b in ((rng.choice("xyz"), rng.randint(0, 8), rng.randint(0, 35)) for _ in range(200)):
        valid = [case for case, B in cases.items() if case[0] == kind and b <= B + 1]
        if valid:
            nearest = min(valid, key=lambda case: (abs(case[1] - a), case[1], abs(case[2] - b), case[2]))
            assert tuple(table.lookup(b=b, a=a, kind=kind).case.values()) == nearest
        else:
            with pytest.raises(kexp.NoConfigError):
                table.lookup(kind=kind, a=a, b=b)


def test_the_default_warns_once_and_obeys_the_constraints_too():
    path = write(by_size(8), constraints=["B >= n"], default={"B": 64})
    table = kexp.load_table(path)
    with pytest.warns(kexp.TableWarning) as caught:
        assert [table.lookup(n=n)[1:] for n in (9, 10)] == [({"B": 64}, "default")] * 2
    assert len(caught) == 1
    with pytest.raises(LookupError, match="B >= n"):
        table.lookup(n=65)
    with pytest.raises(LookupError, match="default"):
        kexp.load_table(path, strict=True).lookup(n=9)


@pytest.mark.parametrize(
    ("case", "cause"), [({}, "n is missing"), ({"N": 1}, "Did you mean 'n'"), ({"n": "x"}, "number")]
)
def test_a_bad_case_names_its_cause(case, cause):
    with pytest.raises(kexp.InputError, match=cause):
        kexp.load_table(write(by_size(8))).lookup(**case)


def test_the_cache_is_bounded_and_its_answers_cannot_be_changed():
    table = kexp.load_table(write(by_size(8)))
    with pytest.raises(TypeError, match="read-only"):
        table.lookup(n=1).config["B"] = 0
    assert all(table.lookup(n=n).config == {"B": 8} for n in range(CACHE_SIZE + 50))
    assert table._cached.cache_info().currsize == CACHE_SIZE
    assert pickle.loads(pickle.dumps(table)).lookup(n=1) == table.lookup(n=1)


@pytest.mark.parametrize("provenance", [{"device": "Another GPU"}, {"triton": "0.1.0"}])
def test_a_foreign_table_warns_and_in_strict_mode_raises(provenance):
    path, (foreign,) = write(by_size(8), provenance=provenance), provenance.values()
    with pytest.warns(kexp.TableWarning, match=foreign):
        kexp.load_table(path, device="This GPU")
    with pytest.raises(kexp.NoConfigError, match=foreign):
        kexp.load_table(path, device="This GPU", strict=True)


def test_a_folder_gives_the_table_for_this_device_and_shape():
    for size, (device, N) in enumerate([("A", 1), ("A", 2), ("B", 2)]):
        provenance = {"kernel": "k", "device": device, "shapes": {"N": N}, "settings": {"dtype": "bf16"}}
        write(by_size(size), f"tables/{size}/table.json", provenance=provenance)
    write(by_size(9), "tables/2.2026-01-01T000000/table.json", provenance=provenance)
    with warnings.catch_warnings(action="error"):
        assert kexp.load_table("tables", device="B", N=2, dtype="torch.bfloat16").lookup(n=1).config == {"B": 2}
    with pytest.warns(kexp.TableWarning, match="tuned on A"):
        assert kexp.load_table("tables", device="B", N=1).lookup(n=1).config == {"B": 0}
    with pytest.raises(kexp.InputError, match="2 tables could serve A"):
        kexp.load_table("tables", device="A")
    with pytest.raises(kexp.InputError, match="no table for N=3"):
        kexp.load_table("tables", device="A", N=3)


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"format": 2}, "Upgrade kexp"), ({"entries": [{}]}, "'case' is missing"), ({"axes": 3}, "valid")],
)
def test_a_broken_table_names_its_cause(change, cause):
    Path(write(by_size(8))).write_text(json.dumps(json.loads(Path("table.json").read_text()) | change))
    with pytest.raises(kexp.InputError, match=cause):
        kexp.load_table("table.json")


def test_the_command(cli):
    path = write(by_size(8, 16))
    assert json.loads(cli("lookup", path, "n=9").stdout) == {"case": {"n": 8}, "config": {"B": 8}, "match": "nearest"}
    assert "no entry for n=9" in cli("lookup", path, "--exact", "n=9", expect=1).stderr
    assert "name=value" in cli("lookup", path, "9", expect=2).stderr
