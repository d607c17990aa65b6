import multiprocessing
import os
import signal
import sqlite3
import time

import pytest
import torch
from support import program

import dnnc
from dnnc.ir.expr import Symbol
from dnnc.lowering.schedules import Config, ranked_configs
from dnnc.lowering.target import Target
from dnnc.passes.expand import expand
from dnnc.runtime.executable import Executable
from dnnc.tuning import search, session, store
from dnnc.tuning.winners import Winner, read_winners, to_json


def region(rows=100, op="softmax", name="x", target=Target()):
    graph = expand(dnnc.parse(program(f"%{name}: f16[B, 256]", f"%y = {op}(%{name}, axis = 1)")).entry, {})
    x = torch.empty(rows, 256, dtype=torch.half, device="meta")
    return Executable(graph).plan([x], (), {Symbol("B"): rows}, target, session.chooser).stages[0].region


def export(folder):
    """Moves the store's winners to a file."""
    (file := folder / "team.json").write_text(to_json(store.winners()))
    store.store_path().unlink()
    return file


def test_a_winner_serves_its_computation_bucket_and_gpu():
    legal = ranked_configs(region())
    assert store.find(region()) is None
    store.save(region(), legal[5], 1.0)
    assert store.find(region(rows=120, name="renamed")) == legal[5]
    for other in (region(rows=300), region(op="log_softmax"), region(target=Target("another GPU"))):
        assert store.find(other) is None


def test_a_winner_that_is_no_longer_legal_is_passed_over():
    store.save(region(), Config("row", 3, (7, 7), (1,)), 1.0)
    assert store.find(region()) is None


@pytest.mark.parametrize("defaults", ["", '"lag": 0, "pieces": 1, '])
def test_a_store_of_format_1_is_read(defaults, tmp_path):
    store.store_path().parent.mkdir()
    with sqlite3.connect(store.store_path()) as database:
        database.executescript(f"""
            CREATE TABLE winners (computation, gpu, name, config, microseconds, PRIMARY KEY (computation, gpu));
            INSERT INTO winners VALUES ('4c8b451e1f02b202b042d574fc75f091ea9ec9ec2b6d8f6604497f21d12e621b',
                'NVIDIA H100 80GB HBM3', 'f',
                '{{{defaults}"lanes": [8, 256], "schedule": "row", "unroll": [1], "warps": 8}}', 2.5);
            PRAGMA user_version = 1;
        """)
    assert store.find(region()) == Config("row", 8, (8, 256), (1,))
    assert [(x.name, x.microseconds) for x in read_winners(export(tmp_path))] == [("f", 2.5)]


@pytest.mark.filterwarnings("ignore:.*newer dnnc")
def test_a_newer_or_a_damaged_store_is_left_alone():
    legal = ranked_configs(region())
    store.save(region(), legal[0], 1.0)
    with sqlite3.connect(store.store_path()) as database:
        database.execute("PRAGMA user_version = 99")
    with pytest.raises(dnnc.Error, match="newer dnnc"):
        store.save(region(), legal[1], 1.0)
    store.store_path().write_text("not a database")
    with pytest.warns(UserWarning, match="cannot use the tuning store"):
        assert store.find(region()) is None
    assert store.store_path().read_text() == "not a database"


@pytest.fixture
def searches(monkeypatch):
    """The regions that were searched. In place of timing, the last legal config wins."""
    searched = []

    def fake(region, *_):
        searched.append(region)
        return search.Outcome(region.name, ranked_configs(region)[-1], 2.0, 1.0, 0, {})

    monkeypatch.setattr(session, "Bench", lambda region, *_: region)
    monkeypatch.setattr(search, "search", fake)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    return searched


def tuned(regions):
    return [session.Tuner(60, print, None).winner(x, {}, torch.device("cuda", 0)) for x in regions]


@pytest.mark.parametrize("through", ["import", "DNNC_TUNINGS"])
def test_an_export_gives_the_same_configs_with_no_timing(searches, through, tmp_path, monkeypatch):
    product = expand(dnnc.parse(program("%x: f16[512, 512]", "%y = matmul(%x, %x)")).entry, {})
    x = torch.empty(512, 512, dtype=torch.half, device="meta")
    regions = [
        region(),
        region(rows=5000),
        Executable(product).plan([x], (), {}, Target(), session.chooser).stages[0].region,
    ]
    configs, file = tuned(regions), export(tmp_path)
    assert (searches, configs) == (regions, [ranked_configs(x)[-1] for x in regions])
    if through == "import":
        store.add(read_winners(file))
        assert to_json(store.winners()) == file.read_text()
    else:
        monkeypatch.setenv("DNNC_TUNINGS", str(file))
        monkeypatch.setenv("DNNC_CACHE_DIR", str(file / "no folder can be made here"))
    assert (tuned(regions), searches) == (configs, regions)


def test_verbose_tells_a_search_from_a_stored_winner(searches, monkeypatch, capsys):
    twice, config = [region()] * 2, ranked_configs(region())[-1]
    monkeypatch.setenv("DNNC_VERBOSE", "1")
    tuned(twice)
    assert capsys.readouterr().err == f"dnnc: tuned @f: {config}; 2.0 to 1.0 us\ndnnc: winner for @f: {config}\n"


def test_the_shared_file_goes_first_while_its_winner_is_legal(tmp_path, monkeypatch):
    legal = ranked_configs(region())
    store.save(region(), legal[1], 1.0)
    monkeypatch.setenv("DNNC_TUNINGS", str(export(tmp_path)))
    store.save(region(), legal[2], 1.0)
    assert store.find(region()) == legal[1]
    monkeypatch.setattr(store, "ranked_configs", lambda _: legal[2:])
    assert store.find(region()) == legal[2]


def test_a_missing_shared_file_is_an_error(monkeypatch):
    monkeypatch.setenv("DNNC_TUNINGS", "missing.json")
    with pytest.raises(dnnc.Error, match=r"DNNC_TUNINGS: cannot read missing\.json"):
        region()


def test_a_winner_with_a_field_from_a_newer_dnnc_is_passed_over():
    legal = ranked_configs(region())
    store.save(region(), legal[1], 1.0)
    store.add([x._replace(config=x.config | {"novelty": 2}) for x in store.winners()])
    assert store.find(region()) is None


def numbered(name, count):
    return [Winner("gpu", name, {"schedule": "row"}, 1.0, f"{name}{n:063x}") for n in range(count)]


def save_many(start, name):
    def until_killed():
        yield from numbered("f", 50000)  # more than SQLite keeps in memory, so the file is half written
        os.kill(os.getpid(), signal.SIGKILL)

    start.wait()
    for winner in numbered(name, 10):
        store.add([winner])
        assert winner in store.winners()
    if name == "0":
        store.add(until_killed())


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_eight_processes_of_which_one_is_killed_leave_a_sound_store():
    context, names = multiprocessing.get_context("fork"), "01234567"
    start = context.Barrier(len(names))
    processes = [context.Process(target=save_many, args=(start, name)) for name in names]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [-signal.SIGKILL] + [0] * 7
    assert store.winners() == [winner for name in names for winner in numbered(name, 10)]
    with sqlite3.connect(store.store_path()) as database:
        assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


def test_a_search_that_the_budget_cuts_short_stores_only_a_gain(searches, monkeypatch):
    def slow(region, default, *_):
        time.sleep(0.3)
        return search.Outcome(region.name, ranked_configs(region)[place], 2.0, 1.0, 0, {})

    monkeypatch.setattr(search, "search", slow)
    for place, wanted in enumerate([region(), region()]):
        session.Tuner(0.25, print, None).winner(wanted, {}, torch.device("cuda", 0))
        assert len(store.winners()) == place
