import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from cafegan.data import order as module
from cafegan.data.order import LANES, Order, fixed_prompts, plan_step, rank_slots

shard_sizes = st.lists(st.integers(1, 40), min_size=1, max_size=8)
seeds = st.integers(0, 2**63 - 1)


def epoch_of(order, epoch):
    return [order.locate(epoch * order.length + turn)[0] for turn in range(order.length)]


@given(shard_sizes, seeds, st.integers(0, 10**6), st.sampled_from([1, 3, 4096]))
def test_each_epoch_holds_each_sample_once(sizes, seed, epoch, window):
    before, module.WINDOW = module.WINDOW, window
    try:
        assert sorted(epoch_of(Order(sizes, seed), epoch)) == list(range(sum(sizes)))
    finally:
        module.WINDOW = before


@given(shard_sizes, seeds, st.integers(2, 12))
def test_batches_that_cross_epochs_lose_nothing(sizes, seed, batch_size):
    order, counts = Order(sizes, seed), np.full(sum(sizes), 3, dtype=np.int32)
    plans = [plan_step(order, counts, step, batch_size, 1) for step in range(sum(sizes))]
    seen = np.bincount(np.concatenate([plan.samples for plan in plans]))
    assert list(seen) == [batch_size] * sum(sizes)


@given(shard_sizes, seeds, st.integers(0, 10**9), st.integers(2, 40))
def test_a_plan_is_a_pure_function_and_well_formed(sizes, seed, step, batch_size):
    counts = np.arange(sum(sizes), dtype=np.int32) % 5 + 1
    used = Order(sizes, seed)
    plan_step(used, counts, step + 77, batch_size, 4)
    plan, again = (plan_step(o, counts, step, batch_size, 4) for o in (used, Order(sizes, seed)))
    assert all(np.array_equal(a, b) for a, b in zip(plan, again, strict=True))
    assert (plan.captions < counts[plan.samples]).all()
    assert sorted(plan.mismatched_slots) == list(range(batch_size))
    assert (plan.mismatched_slots != np.arange(batch_size)).all()


def test_seeds_and_epochs_shuffle_differently():
    orders = [epoch_of(Order([200], seed), epoch) for seed in (0, 1) for epoch in (0, 1)]
    assert len({tuple(order) for order in orders}) == 4


def test_a_ranks_slice_stays_within_a_few_shards():
    order, counts = Order([5000] * 400, seed=0), np.ones(2_000_000, dtype=np.int32)
    slots = rank_slots(256, 1, rank=3, ranks=8)
    samples = [plan_step(order, counts, step, 256, 1).samples[slots] for step in range(50)]
    assert len(set(np.concatenate(samples) // 5000)) <= 2 * LANES // 8


@given(st.integers(1, 4), st.integers(1, 4), st.integers(1, 4))
def test_micro_batches_hold_the_same_slots_on_any_number_of_ranks(parts, ranks, each):
    size = parts * ranks * each
    shares = [rank_slots(size, parts, rank, ranks).reshape(parts, -1) for rank in range(ranks)]
    assert np.array_equal(np.hstack(shares), np.arange(size).reshape(parts, -1))


@given(st.integers(1, 30), st.integers(1, 100))
def test_fixed_prompts_use_the_photos_evenly(photos, count):
    prompts = fixed_prompts(np.full(photos, 2, dtype=np.int32), count, 3, seed=0)
    uses = np.bincount(prompts.samples, minlength=photos)
    assert uses.sum() == len(prompts.noise) == count
    assert uses.max() - uses.min() <= 1
