import random

import numpy as np
import pytest

from strata.experts.cache import ExpertCache, Shelf, size_pools


@pytest.mark.parametrize("seed", range(40))
def test_every_chosen_expert_runs_once_from_a_slot_that_holds_it(seed):
    rng = random.Random(seed)
    shelves = {
        layer: Shelf(rng.randint(1, 20), rng.choice([256, 768])) for layer in range(2, rng.randint(3, 8))
    }
    budget = rng.randint(0, 60) * 768
    pools = size_pools(shelves, budget)
    assert sum(size * count for size, count in pools.items()) <= budget + sum(pools)
    cache, held = ExpertCache(shelves, pools), {}

    def apply(layer, wave):
        size = shelves[layer].slot_bytes
        for expert, slot in zip(wave.experts[wave.absent], wave.slots[wave.absent], strict=True):
            assert 0 <= slot < pools[size]
            assert (layer, expert) not in held.values()
            held[size, slot] = layer, expert
        assert [held[size, slot] for slot in wave.slots] == [(layer, expert) for expert in wave.experts]

    for layer, wave in cache.first_fill():
        apply(layer, wave)
    assert len(held) == sum(pools.values())
    for _ in range(30):
        for layer, shelf in shelves.items():
            chosen, ran = rng.choices(range(shelf.count), k=rng.randint(1, 30)), []
            for wave in cache.waves(layer, chosen):
                apply(layer, wave)
                ran += wave.experts.tolist()
            assert sorted(ran) == sorted(set(chosen))
        cache.age()


def test_the_cache_follows_a_change_of_subject():
    shelves = dict.fromkeys(range(4), Shelf(16, 256))
    cache = ExpertCache(shelves, size_pools(shelves, 12 * 256))

    def misses(favourites):
        cache.age()
        return sum(int(np.sum(wave.absent)) for layer in shelves for wave in cache.waves(layer, favourites))

    for favourites in ([5, 9], [11, 14]):
        history = [misses(favourites) for _ in range(1000)]
        assert history[0] == 8
        assert not any(history[-300:])
