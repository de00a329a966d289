"""The data module in other people's hands."""

import json
import pickle
import shutil
import warnings

import numpy as np
import pytest
import pytorch_lightning as pl
import torch


class Recorder(pl.LightningModule):
    """Somebody else's model, which notes what it is given."""

    def __init__(self, folder):
        super().__init__()
        self.folder, self.seen = folder, {"train": {}, "val": {}}
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def note(self, split, batch):
        names = batch.get("label", batch.get("index", torch.zeros(0)))
        self.seen[split].setdefault(self.current_epoch, []).extend(names.tolist())
        return batch["image"].mean() * self.weight

    def training_step(self, batch):
        return self.note("train", batch)

    def validation_step(self, batch):
        self.log("score", self.note("val", batch), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

    def on_fit_end(self):
        (self.folder / f"rank{self.global_rank}.json").write_text(json.dumps(self.seen))


def fit(data, folder, epochs, checkpoint=None, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = pl.Trainer(
        max_epochs=epochs, accelerator="cpu", default_root_dir=folder, **quiet, **options
    )
    trainer.fit(Recorder(folder), data, ckpt_path=checkpoint)
    return [json.loads(file.read_text()) for file in sorted(folder.glob("rank*.json"))]


def epochs_of(data, count):
    length = data.batches_per_epoch
    streams = (data.stream(epoch * length, (epoch + 1) * length) for epoch in range(count))
    return [[label for batch in stream for label in batch["label"].tolist()] for stream in streams]


@pytest.mark.filterwarnings("ignore:Checkpoint directory")
def test_a_host_apps_trainer_gets_a_new_pass_each_epoch_also_after_resuming(shop, tmp_path):
    dataset = [*shop.write_numbered(), "hardware.num_workers=2"]
    expected = epochs_of(shop.module(*dataset), 3)
    (seen,) = fit(shop.module(*dataset), tmp_path, 2)
    assert list(seen["train"].values()) == expected[:2]
    assert seen["val"]["1"] == [0, 1, 2, 3, 4]
    (seen,) = fit(shop.module(*dataset), tmp_path, 3, next(tmp_path.rglob("*.ckpt")))
    assert seen["train"] == {"2": expected[2]}


def test_a_host_apps_trainer_can_overfit_one_batch(shop, tmp_path):
    (seen,) = fit(shop.numbered(), tmp_path, 2, overfit_batches=1)
    assert seen["train"]["0"] == seen["train"]["1"]


def test_a_host_apps_trainer_has_nothing_to_warn_about(shop, tmp_path):
    data = shop.pairs("transforms=cerebras", "hardware.num_workers=3")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fit(data, tmp_path, 1)
    shown = [str(each.message) for each in caught if issubclass(each.category, UserWarning)]
    # Lightning also remarks on what this machine has.
    assert [message for message in shown if "GPU" not in message and "srun" not in message] == []


@pytest.mark.parametrize("val", [5, 1])
def test_two_ranks_of_a_host_app_share_each_epoch_once(shop, tmp_path, monkeypatch, val):
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    data = shop.numbered("batch_size=4", "hardware.num_workers=1", train=8, val=val)
    expected = epochs_of(data, 2)
    first, second = fit(data, tmp_path, 2, devices=2, strategy="ddp_fork")
    assert list(first["train"].values()) == [epoch[::2] for epoch in expected]
    assert list(second["train"].values()) == [epoch[1::2] for epoch in expected]
    scored = [label for label in first["val"]["1"] + second["val"]["1"] if label >= 0]
    assert sorted(scored) == list(range(val))


def test_it_can_be_pickled_before_and_after_use(shop, snapshot):
    data = shop.pairs("hardware.num_workers=1")
    unused = pickle.dumps(data)
    expected = snapshot(data.stream(0, 3))
    for copy in map(pickle.loads, (unused, pickle.dumps(data))):
        assert snapshot(copy.stream(0, 3)) == expected
        copy.close()


def test_building_it_reads_nothing(shop):
    data = shop.module("dataset=folder", "dataset.classes=3", "loader.use_worker_cache=true")
    assert data.batch_size == 2
    assert not shop.root.exists()
    assert not shop.cache.exists()


def test_the_fingerprint_follows_the_data_and_not_its_place(shop, tmp_path):
    dataset = shop.write_numbered()
    prints = [shop.module(*dataset).fingerprint()]
    moved = shutil.copytree(shop.root, tmp_path / "moved")
    assert shop.module(*dataset, f"dataset.root={moved}").fingerprint() == prints[0]
    shop.save("train/01/a.png", np.zeros((40, 40, 3), np.uint8))
    prints.append(shop.module(*dataset).fingerprint())
    (shop.root / "train/01/a.png").rename(shop.root / "train/01/b.png")
    prints.append(shop.module(*dataset).fingerprint())
    assert len(set(prints)) == 3


def test_the_fingerprint_notices_a_relabelled_mask_of_the_same_size(shop):
    dataset = shop.write_pairs()
    (shop.root / "masks/train/00.png").unlink()
    prints = set()
    for label in (1, 2):
        shop.save("masks/train/00.bmp", np.full((48, 64), label, np.uint8))
        prints.add(shop.module(*dataset).fingerprint())
    assert len(prints) == 2


def test_waiting_is_timed_and_advice_comes_only_when_it_is_high(shop):
    data = shop.pairs("cache=off")
    loader = data.train_dataloader()
    list(loader)
    assert loader.seconds_waiting > 0
    assert data.waiting_report(1, 100) == "1% of the time went on waiting for data."
    assert "cache=auto; hardware.num_workers=2" in data.waiting_report(60, 100)


def test_its_summary_shows_class_names_as_text(shop):
    data = shop.pairs("dataset.classes=[a,'<b>',c]")
    data.setup()
    assert "8 train, 3 val" in str(data)
    assert "a, <b>, c" in repr(data)


def test_a_format_that_knows_its_image_size_is_not_indexed_to_find_large_images(shop, monkeypatch):
    pixels = ["channels=3", "exact_channels=false", "pixel_type=uint8", "pixel_range=null"]
    data = shop.pairs(*(f"dataset.{option}" for option in pixels), "dataset.keep_copies=true")
    monkeypatch.setattr(type(data.dataset), "largest_image", 48 * 64)
    assert [len(data.train_dataloader()), len(data.val_dataloader())] == [4, 3]
    assert not (shop.cache / "index").exists()
