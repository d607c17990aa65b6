"""Tunes sizes that common models have, and writes the table that ships with dnnc. Other GPUs' entries stay."""

import itertools
import math
import os
import tempfile
from functools import partial

import torch

import dnnc
from dnnc.tuning import search, session, store, table
from dnnc.tuning.winners import Winner, read_winners, to_json
from dnnc.tuning.workers import Workers

LAYERS = [("LSTM", 32, 1024), ("LSTM", 128, 256), ("LSTM", 128, 512), ("GRU", 32, 256), ("GRU", 128, 1024)]
"""With their batches and hidden sizes."""
LINEARS = [(768, 768), (768, 3072), (3072, 768), (4096, 4096), (4096, 14336), (14336, 4096)]
"""Of BERT-base, and of Llama 3 8B."""
TOKENS = [16, 64, 256]
LOGITS = [32000, 50257, 128256]
ROWS = [16, 64]


def randn(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.half)


def train(kind, batch, hidden):
    layer = getattr(dnnc.nn, kind)(hidden, hidden, device="cuda", dtype=torch.half)
    layer(randn(100, batch, hidden))[0].backward(randn(100, batch, hidden))


def run(parameters, body):
    function = dnnc.compile(dnnc.parse(f"func @f({parameters}) {{ %y = {body}  return %y }}"))
    function(*(randn(*parameter.type.dims) for parameter in function.parameters))


def calls():
    """Each with the first word of the outlines that it is for."""
    for (depth, columns), tokens in itertools.product(LINEARS, TOKENS):
        parameters = f"%x: f16[{tokens}, {depth}], %w: f16[{columns}, {depth}]"
        yield "product", partial(run, parameters, "inner_product(%x, %w)")
    for width, rows in itertools.product(LOGITS, ROWS):
        yield "rows", partial(run, f"%x: f16[{rows}, {width}]", "softmax(%x, axis = 1)")
    for layer in LAYERS:
        yield "cell", partial(train, *layer)


class Tabulator(session.Tuner):
    limits = search.Limits(48, 5)
    wanted = ""

    def on_miss(self, region, sizes, device):
        if not (outline := table.outline(region) or "").startswith(self.wanted):
            return None
        config = super().on_miss(region, sizes, device)
        found, (computation, gpu) = self.outcomes[-1], store.key_of(outline, region.target)
        print(f"{outline}: {config}; {found.before:.1f} to {found.after:.1f} µs", flush=True)
        winners = {winner.key: winner for winner in read_winners(table.FILE)}
        winners[computation, gpu] = Winner(gpu, outline, store.settings_of(config), round(found.after, 1), computation)
        table.FILE.write_text(to_json(sorted(winners.values(), key=lambda winner: winner[:2])))
        return config


def main():
    with tempfile.TemporaryDirectory() as os.environ["DNNC_CACHE_DIR"], Workers() as workers:
        session.chooser = Tabulator(math.inf, lambda *_: None, workers)
        for wanted, call in calls():
            session.chooser.wanted = wanted
            call()


if __name__ == "__main__":
    main()
