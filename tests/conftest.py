import pytest
import torch

import dnnc
from dnnc.lowering.schedules import ranked_configs
from dnnc.tuning import session


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    """An empty tuning store, seeded inputs, and fresh tensors full of NaN, so that a skipped write shows."""
    monkeypatch.setenv("DNNC_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(session, "chooser", session.Untuned())
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True, warn_only=True)


@pytest.fixture
def choose(monkeypatch):
    """Replaces the cost model's choice by a function of the legal configs."""

    def install(pick, with_cuts=False):
        class Forced(session.Untuned):
            def on_miss(self, region, sizes, device):
                legal = ranked_configs(region)
                return pick([x for x in legal if with_cuts or region.recurrence or x.schedule != "cut"])

        monkeypatch.setattr(session, "chooser", Forced())

    return install


@pytest.fixture
def kernels_and_no_earlier_graphs():
    torch.compiler.reset()
    full_f32 = torch.backends.cudnn.flags(enabled=True, allow_tf32=False)
    with dnnc.interpret(), full_f32, torch.compiler.config.patch(force_disable_caches=True):
        yield
