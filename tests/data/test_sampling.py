"""Which samples reach which rank, and when."""

import random

import pytest
import torch

from seglab.core.errors import ConfigError
from seglab.data.options import LoaderOptions
from seglab.data.sampling import EvaluationPlan, Shard, TrainingPlan


def plans(ranks, samples, batch_size, seed=0, **options):
    shards = (Shard(rank, ranks) for rank in range(ranks))
    return [TrainingPlan(samples, batch_size, s, seed, LoaderOptions(**options)) for s in shards]


def epoch_of(plan, epoch=0):
    count = plan.batches_per_epoch
    return [
        plan.batch_indices(number).indices for number in range(epoch * count, (epoch + 1) * count)
    ]


def flat(lists):
    return [item for each in lists for item in each]


def labels(loader):
    return [batch["label"].tolist() for batch in loader]


def test_ranks_split_the_same_global_batches_whatever_their_number():
    rng = random.Random(0)
    for _ in range(100):
        ranks = rng.randint(1, 4)
        size = ranks * rng.randint(1, 4)
        options = {"samples": rng.randint(size, 60), "batch_size": size}
        (whole,), number = plans(1, **options), rng.randrange(100)
        parts = [plan.batch_indices(number) for plan in plans(ranks, **options)]
        merged = sorted(pair for p in parts for pair in zip(p.positions, p.indices, strict=True))
        expected = whole.batch_indices(number)
        assert merged == list(zip(expected.positions, expected.indices, strict=True))


def test_echoing_brings_in_new_samples_at_an_even_rate_until_all_are_seen():
    rng = random.Random(0)
    for _ in range(30):
        samples, echo = 4 * rng.randint(1, 30), rng.randint(2, 7)
        (plain,), (echoing,) = (plans(1, samples=samples, batch_size=4, echo=n) for n in (1, echo))
        stream = flat(flat(epoch_of(echoing, epoch) for epoch in range(echo)))
        firsts = [stream.index(sample) for sample in flat(epoch_of(plain))]
        assert firsts == list(range(0, samples * echo, echo))
        assert epoch_of(echoing, echo) == epoch_of(plain, echo)


def test_shards_never_overlap_and_the_dropped_tail_changes():
    seen = set()
    for epoch in range(20):
        shards = [flat(epoch_of(plan, epoch)) for plan in plans(2, samples=10, batch_size=4)]
        assert len({*shards[0], *shards[1]}) == 8
        seen.update(*shards)
    assert seen == set(range(10))


def test_without_drop_last_every_sample_is_seen_and_ranks_take_equal_transforms():
    rng = random.Random(1)
    for _ in range(100):
        ranks, share, samples = rng.randint(1, 4), rng.randint(2, 4), rng.randint(1, 40)
        options = {"samples": samples, "batch_size": ranks * share, "drop_last": False}
        epochs = [epoch_of(plan) for plan in plans(ranks, **options)]
        assert {index for batches in epochs for batch in batches for index in batch} == set(
            range(samples)
        )
        sizes = {tuple(map(len, batches)) for batches in epochs}
        assert len(sizes) == 1
        assert min(sizes.pop()) >= 2


def test_evaluation_covers_each_sample_once_over_any_ranks():
    rng = random.Random(2)
    for _ in range(100):
        ranks, samples, size = rng.randint(1, 5), rng.randint(1, 20), rng.randint(1, 4)
        fill, found, lengths = rng.random() < 0.5, [], set()
        for rank in range(ranks):
            plan = EvaluationPlan(
                samples=samples, batch_size=size, shard=Shard(rank, ranks), fill=fill
            )
            found += flat(epoch_of(plan))
            lengths.add(plan.batches_per_epoch)
        assert sorted(found) == list(range(samples))
        assert len(lengths) == 1 or not fill


def test_a_batch_that_ranks_cannot_split_is_refused_with_one_they_can():
    with pytest.raises(ConfigError, match="batch_size=6"):
        plans(3, samples=10, batch_size=4)


def test_duplicating_ranks_each_shuffle_everything_with_seed_plus_rank():
    first, second = plans(2, samples=6, batch_size=4, duplicate_act_worker_data=True)
    assert sorted(flat(epoch_of(first))) == sorted(flat(epoch_of(second))) == list(range(6))
    assert epoch_of(second) == epoch_of(*plans(1, samples=6, batch_size=2, seed=1))


@pytest.mark.parametrize("drop_last", [True, False])
def test_training_never_gets_a_lone_sample_and_validation_keeps_all(shop, drop_last):
    data = shop.numbered(f"loader.drop_last={drop_last}", train=3, val=3)
    assert [len(batch) for batch in labels(data.train_dataloader())] == [2] * (2 - drop_last)
    assert labels(data.val_dataloader()) == [[0, 1], [2]]


def test_fewer_samples_than_a_batch_still_train_and_say_so(shop, caplog):
    caplog.set_level("INFO", "seglab")
    data = shop.numbered("batch_size=8", train=3, val=1)
    (batch,) = labels(data.train_dataloader())
    assert len(batch) == 8
    assert set(batch) == {0, 1, 2}
    assert "repeated to fill it" in caplog.text
    assert {*labels(data.stream(0, 1, Shard(1, 2)))[0]} == {0, 1, 2}
    assert "duplicate_act_worker_data" in caplog.text


def test_each_pass_has_a_new_order_and_the_stream_joins_them_up(shop, snapshot):
    data = shop.numbered()
    loader = data.train_dataloader()
    passes = [snapshot(loader), snapshot(loader), snapshot(data.train_dataloader())]
    assert len({str([batch["label"] for batch in each]) for each in passes}) == 3
    assert snapshot(data.stream(3, 13)) == flat(passes)[3:13]
    assert len(data.stream(3, 13)) == 10


def test_loading_leaves_the_global_generators_alone(shop):
    data = shop.numbered("hardware.num_workers=1")
    before = random.getstate(), torch.get_rng_state().tolist()
    labels(data.train_dataloader())
    assert (random.getstate(), torch.get_rng_state().tolist()) == before


def test_shuffle_options(shop):
    dataset = shop.write_numbered(train=5)

    def order(*overrides):
        return flat(labels(shop.module(*dataset, *overrides).train_dataloader()))

    assert order("loader.shuffle=false") == [0, 1, 2, 3]
    assert order("loader.shuffle=false", "loader.drop_remainder=false") == [0, 1, 2, 3, 4, 0]
    assert order("loader.shuffle_seed=7", "loader.shuffle=null") == order("seed=7") != order()


@pytest.mark.parametrize("listed", [False, True])
def test_a_sampler_replaces_order_and_sharding_for_folders_and_lists(shop, listed):
    (shop.root / "train").mkdir(parents=True)
    (shop.root / "all.txt").write_text("".join(f"train/{n:02}/a.png {n}\n" for n in range(10)))
    lists = ["dataset.train=all.txt", "dataset.val=all.txt"] if listed else []
    data = shop.numbered("loader.sampler=[7,7,2,5]", "dataset.keep_copies=true", *lists)
    assert labels(data.train_dataloader()) == [[7, 7], [2, 5]]
    assert labels(data.stream(0, 4, Shard(1, 2))) == [[7], [7], [2], [5]]


def test_a_random_sampler_differs_by_epoch_and_can_be_resumed(shop):
    sampler = "_target_:torch.utils.data.WeightedRandomSampler,weights:[0,1,1,1],num_samples:8"
    data = shop.numbered(f"loader.sampler={{{sampler}}}")
    batches = labels(data.stream(0, 8))
    assert set(flat(batches)) == {1, 2, 3}
    assert batches[:4] != batches[4:]
    assert labels(data.stream(5, 8)) == batches[5:]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("loader.sampler=[0,10]", "index 10"),
        ("loader.sampler=[]", "no indices"),
        ("loader.sampler=random", "list of indices"),
        ("loader.shuffle_seed=-1", "shuffle_seed"),
        ("loader.target_transform=int", "callable"),
        ("loader.worker_cache_limit=80", "worker_cache_limit.*at most 1"),
        ("+loader.shufle=true", "Did you mean 'shuffle'"),
        ("batch_size=0", "batch_size=0 is not valid"),
        ("seed=-1", "seed=-1 is not valid"),
        ("cache.max_gb=-1", "max_gb"),
    ],
)
def test_impossible_options_are_named(shop, override, message):
    with pytest.raises(ConfigError, match=message):
        labels(shop.numbered(override).train_dataloader())
