import itertools
import math

from dnnc.lowering.schedules import Config
from dnnc.lowering.schedules.cut import Cut
from dnnc.tuning.guide import Guide


def test_timings_lead_away_from_a_wrong_model():
    def distance(config, warps, lanes, pieces):
        pairs = (config.warps, warps), (config.lanes[1], lanes), (config.pieces, pieces)
        return 1 + 0.1 * sum(abs(math.log2(a / b)) for a, b in pairs)

    sizes = itertools.product((1, 2, 4, 8, 16), (64 << n for n in range(8)), (1 << n for n in range(10)))
    configs = [Config("row", warps, (1, lanes), (1,), pieces) for warps, lanes, pieces in sizes]
    estimates = dict(sorted(((x, distance(x, 2, 128, 2)) for x in configs), key=lambda item: item[1]))
    cut, best = Cut("cut", 0, (), at=3), Config("row", 8, (1, 2048), (1,), 64)
    guide = Guide(estimates | {cut: math.inf}, next(iter(estimates)))
    assert guide.next() == cut
    for _ in range(40):
        config = guide.next()
        guide.record(config, distance(config, 8, 2048, 64))
    assert (best in guide.timings, list(estimates).index(best) > 300) == (True, True)


def test_a_cut_may_be_all_there_is():
    cut = Cut("cut", 0, ())
    assert Guide({cut: math.inf}, cut).untried == []
