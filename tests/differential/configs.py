"""Chooses among a region's legal configs at random: first a form, so that rare ones get their turn."""

import contextlib
import random
from dataclasses import replace
from unittest import mock

from dnnc.lowering import builder
from dnnc.lowering.schedules import Config, ranked_configs
from dnnc.lowering.target import Buckets
from dnnc.runtime import executable
from dnnc.runtime.devices import CPU, target_of
from dnnc.tuning import session

_MOST_INTERPRETED_PIECES = 24


def form(config):
    """The schedule, with the choices that change its loop nest and not only the sizes in it."""
    is_recurrence, kind = config.schedule == "recurrence", type(config).__name__.lower()
    traits = {
        kind: kind in ("phased", "patch"),
        "tiled": config.schedule == "pointwise" and len(config.lanes) == 3,
        "unrolled": config.schedule in ("pointwise", "window") and max(config.unroll, default=1) > 1,
        "resident": config.cluster > 0,
        "cluster": config.cluster > 1,
        "team" if is_recurrence else "split": config.pieces > 1 and not config.lag,
        "scattered": config.split > 1,
        "warpgroups": config.warpgroups,
        "lagged": config.lag > 0,
        "transposed": getattr(config, "is_transposed", False),
        "packed": getattr(config, "packed", ()),
        "capped": getattr(config, "registers", 0),
    }
    return " ".join([config.schedule, *(trait for trait, applies in traits.items() if applies)])


class Chooser(session.Untuned):
    def __init__(self, seed):
        super().__init__()
        self.seed = seed
        self.chosen: list[Config] = []

    def winner(self, region, sizes, device):
        rng, forms = random.Random(f"{self.seed} {len(self.chosen)}"), {}
        legal = ranked_configs(region) if self.seed else [self.guess(region)]
        # Each piece of a split row may merge all the others, which takes the interpreter minutes.
        for config in [x for x in legal if device != CPU or x.pieces <= _MOST_INTERPRETED_PIECES] or legal:
            forms.setdefault(form(config), []).append(config)
        alike = rng.choice(list(forms.values()))
        config = rng.choice(alike[: rng.choice([3, 20, len(alike)])])
        # A lag is so many idle blocks, which take the interpreter a millisecond each.
        self.chosen.append(replace(config, lag=min(config.lag, 2)) if device == CPU else config)
        return self.chosen[-1]


@contextlib.contextmanager
def choosing(case):
    """Gives a list that fills with the configs. An error inside gets them as a note."""

    def target(device):
        own = target_of(device)
        own = replace(own, multiprocessors=case.multiprocessors or own.multiprocessors)
        is_older = case.variant == "sm_80" and device == CPU
        return replace(own, capability=80, shared_bytes=163 << 10) if is_older else own

    def buckets(sizes, batches, stock=Buckets.of):
        return stock(
            {symbol: size * (4 if case.variant == "general" else 1) for symbol, size in sizes.items()}, batches
        )

    with (
        mock.patch.object(session, "chooser", Chooser(case.configs)) as chooser,
        mock.patch.object(executable, "target_of", target),
        mock.patch.object(Buckets, "of", buckets),
        mock.patch.object(builder, "_NARROW_LIMIT", 0 if case.variant == "wide" else builder._NARROW_LIMIT),
    ):
        try:
            yield chooser.chosen
        except Exception as error:
            error.add_note(f"configs: {'; '.join(map(str, chooser.chosen))}")
            raise
