import sqlite3

import pytest
import torch
from support import program

import dnnc
from dnnc.ir.expr import Symbol
from dnnc.lowering.schedules import Config, ranked_configs
from dnnc.lowering.target import Target
from dnnc.passes.expand import expand
from dnnc.runtime.executable import Executable
from dnnc.tuning import session, store


def region(rows=100, op="softmax", name="x", target=Target()):
    graph = expand(dnnc.parse(program(f"%{name}: f16[B, 256]", f"%y = {op}(%{name}, axis = 1)")).entry, {})
    x = torch.empty(rows, 256, dtype=torch.half, device="meta")
    return Executable(graph).plan([x], (), {Symbol("B"): rows}, target, session.chooser).regions[0]


def test_a_winner_serves_its_computation_bucket_and_gpu():
    legal = ranked_configs(region())
    assert store.find(region(), legal) is None
    store.save(region(), legal[5], 1.0)
    assert store.find(region(rows=120, name="renamed"), legal) == legal[5]
    for other in (region(rows=300), region(op="log_softmax"), region(target=Target("another GPU"))):
        assert store.find(other, legal) is None


def test_a_winner_that_is_no_longer_legal_is_passed_over():
    store.save(region(), Config("row", 3, (7, 7), (1,)), 1.0)
    assert store.find(region(), ranked_configs(region())) is None


def test_a_store_of_format_1_is_read():
    store.store_path().parent.mkdir()
    with sqlite3.connect(store.store_path()) as database:
        database.executescript("""
            CREATE TABLE winners (computation, gpu, name, config, microseconds, PRIMARY KEY (computation, gpu));
            INSERT INTO winners VALUES ('4c8b451e1f02b202b042d574fc75f091ea9ec9ec2b6d8f6604497f21d12e621b',
                'NVIDIA H100 80GB HBM3', 'f',
                '{"lanes": [8, 256], "schedule": "row", "unroll": [1], "warps": 8}', 2.5);
            PRAGMA user_version = 1;
        """)
    assert store.find(region(), ranked_configs(region())) == Config("row", 8, (8, 256), (1,))


def test_a_newer_or_a_damaged_store_is_left_alone():
    legal = ranked_configs(region())
    store.save(region(), legal[0], 1.0)
    with sqlite3.connect(store.store_path()) as database:
        database.execute("PRAGMA user_version = 99")
    with pytest.raises(dnnc.Error, match="newer dnnc"):
        store.save(region(), legal[1], 1.0)
    store.store_path().write_text("not a database")
    with pytest.raises(dnnc.Error, match="cannot use the tuning store"):
        store.find(region(), legal)
    assert store.store_path().read_text() == "not a database"
