"""What a batch holds."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn.functional import one_hot

from seglab.core.errors import ConfigError, DataError
from seglab.core.sample import NO_LABEL
from seglab.data.sampling import Shard


def stored_masks(shop, count):
    files = [shop.root / f"masks/val/{number:02}.png" for number in range(count)]
    return torch.from_numpy(np.stack([Image.open(file) for file in files])).long()


def joined(loader, key):
    return torch.cat([batch[key] for batch in loader])


def test_a_classification_batch_is_a_channels_last_image_and_an_int32_label(shop):
    batch = next(iter(shop.numbered().train_dataloader()))
    assert {key: value.dtype for key, value in batch.items()} == {
        "image": torch.float32,
        "label": torch.int32,
    }
    assert batch["image"].shape == (2, 3, 32, 32)
    assert batch["image"].is_contiguous(memory_format=torch.channels_last)


def test_a_target_transform_replaces_the_cast_of_labels(shop):
    data = shop.numbered("loader.target_transform={_target_:numpy.poly1d,c_or_r:[0.5,1]}")
    assert joined(data.val_dataloader(), "label").tolist() == [1, 1.5, 2, 2.5, 3]


def test_validation_is_the_normalised_files_every_time(shop):
    data = shop.pairs()
    pixels = np.stack([Image.open(file) for file in sorted(shop.root.glob("images/val/*"))])
    expected = (pixels / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    for _ in range(2):
        images = joined(data.val_dataloader(), "image").permute(0, 2, 3, 1)
        np.testing.assert_allclose(images, expected, atol=1e-5)
    assert torch.equal(joined(data.val_dataloader(), "truth").long(), stored_masks(shop, 3))


def test_the_cerebras_pipeline_validates_unaugmented_in_one_dtype(shop, snapshot):
    data = shop.pairs("transforms=cerebras")
    assert snapshot(data.val_dataloader()) == snapshot(data.val_dataloader())
    batches = [*data.stream(0, 8), *data.val_dataloader()]
    assert {(b["image"].dtype, b["mask"].dtype) for b in batches} == {(torch.float32, torch.int32)}
    assert torch.equal(joined(data.val_dataloader(), "mask").long(), stored_masks(shop, 3))


def test_the_three_mask_formats_say_the_same(shop):
    dataset = shop.write_pairs(classes=2)
    masks = stored_masks(shop, 3)
    valid = masks != 255
    loaders = {
        loss: shop.module(*dataset, f"loss={loss}").val_dataloader()
        for loss in ("ssce", "bce", "multilabel_bce")
    }
    assert torch.equal(joined(loaders["ssce"], "mask"), masks)
    assert torch.equal(joined(loaders["bce"], "mask"), (masks == 1).float()[:, None])
    planes = (one_hot(masks * valid, 2) * valid[..., None]).permute(0, 3, 1, 2).float()
    assert torch.equal(joined(loaders["multilabel_bce"], "mask"), planes)
    assert torch.equal(joined(loaders["bce"], "valid_masks"), valid)
    assert torch.equal(joined(loaders["multilabel_bce"], "valid_masks"), valid)


def test_an_unknown_or_unfit_mask_format_is_refused(shop):
    dataset = shop.write_pairs(classes=3)
    with pytest.raises(ConfigError, match=r"loss\.mask_format"):
        shop.module(*dataset, "loss.mask_format=dense")
    with pytest.raises(ConfigError, match="two classes"):
        shop.module(*dataset, "loss=bce").setup()


@pytest.mark.parametrize("workers", [0, 1])
def test_mixed_precision_leaves_class_numbers_exact(shop, workers):
    dataset = shop.write_pairs(val=1)
    shop.save("masks/val/00.png", np.full((48, 64), 2049, np.uint16))
    options = [*dataset, "dataset.classes=3000", f"hardware.num_workers={workers}"]
    (half,) = shop.module(
        *options, "hardware=cpu", "hardware.mixed_precision=true"
    ).val_dataloader()
    (full,) = shop.module(*options).val_dataloader()
    assert torch.equal(half["image"], full["image"].bfloat16())
    assert half["mask"].unique().tolist() == half["truth"].unique().tolist() == [2049]


def test_matting_keeps_its_opacity(shop):
    shop.write_pairs(train=2)
    for number in range(2):
        shop.save(f"masks/train/{number:02}.png", np.full((48, 64), 51, np.uint8))
    options = ["dataset=folder", "dataset.matting=true", "transforms.size=[128,128]"]
    (batch,) = shop.module(*options).train_dataloader()
    assert batch["mask"][batch["valid_masks"]].unique().tolist() == pytest.approx([0.2])
    assert batch["mask"][~batch["valid_masks"]].unique().tolist() == [255]


def test_ground_truths_of_different_sizes_are_padded_with_the_ignore_label(shop):
    dataset = shop.write_pairs(val=2)
    shop.save("images/val/01.png", np.zeros((20, 90, 3), np.uint8))
    shop.save("masks/val/01.png", np.ones((20, 90), np.uint8))
    (batch,) = shop.module(*dataset, "transforms=cerebras").val_dataloader()
    assert batch["truth"].shape == (2, 48, 90)
    assert (batch["truth"][1] != 255).sum() == (batch["truth"][1, :20] == 1).sum() == 20 * 90
    assert (batch["truth"][0, :, 64:] == 255).all()


def test_training_images_of_different_sizes_need_a_transform_that_fixes_one(shop):
    dataset = shop.write_pairs(train=2)
    data = shop.module(*dataset, "transforms.train.random_crop=null")
    with pytest.raises(ConfigError, match="fixes the size"):
        list(data.train_dataloader())


def test_padding_samples_fill_short_batches_and_count_nowhere(shop):
    data = shop.pairs("transforms=cerebras", "batch_size=4", val=5)
    shards = [list(data.eval_loader("val", Shard(rank, 2), fill=True)) for rank in range(2)]
    assert [joined(shard, "index").tolist() for shard in shards] == [[0, 2, 4, -1], [1, 3, -1, -1]]
    assert (shards[1][1]["mask"] == 255).all()
    assert (shards[1][1]["truth"] == 255).all()


def test_a_shard_may_be_empty_unless_it_is_filled(shop):
    data = shop.numbered(val=1)
    assert list(data.eval_loader("val", Shard(1, 2))) == []
    assert joined(data.eval_loader("val", Shard(1, 2), fill=True), "label").tolist() == [NO_LABEL]


def test_a_part_is_some_rows_of_the_same_batches(shop):
    data = shop.numbered("batch_size=4")
    whole = list(data.stream(0, 4))
    part = list(data.stream(0, 1).part(range(1, 4, 2), range(1, 4)))
    assert [b["image"].tolist() for b in part] == [b["image"][1:].tolist() for b in whole[1::2]]


@pytest.mark.parametrize("workers", [0, 2])
def test_an_unreadable_file_is_an_error_that_names_it_with_no_traceback(shop, workers):
    data = shop.numbered(f"hardware.num_workers={workers}")
    (shop.root / "train/03/a.png").write_bytes(b"")
    with pytest.raises(DataError, match=r"03/a\.png") as caught:
        list(data.train_dataloader())
    assert "Traceback" not in str(caught.value)
    assert caught.value.faults[0].kind == "unreadable"


def test_skipping_is_counted_and_keeps_training_batches_full(shop, snapshot, caplog):
    options = [*shop.write_numbered(), "dataset.skip_unreadable=true"]
    for name in ("train/03", "val/00", "val/01", "val/03"):
        file = shop.root / name / "a.png"
        file.write_bytes(file.read_bytes()[:200])
    data = shop.module(*options, "hardware.num_workers=2")
    trained = joined(data.stream(0, 10), "label").tolist()
    assert len(trained) == 20
    assert set(trained) == set(range(10)) - {3}
    assert joined(data.val_dataloader(), "label").tolist() == [2, 4]
    assert data.skipped == 4
    assert caplog.text.count("train/03/a.png") == 1
    assert snapshot(data.stream(0, 5)) == snapshot(shop.module(*options).stream(0, 5))


def test_skipping_everything_is_an_error(shop):
    data = shop.numbered("dataset.skip_unreadable=true", train=2, val=2)
    for file in shop.root.rglob("*.png"):
        file.write_bytes(b"")
    with pytest.raises(DataError, match="Too few files are readable"):
        list(data.train_dataloader())
    with pytest.raises(DataError, match="Too few files are readable"):
        list(data.val_dataloader())


def test_skipping_does_not_hide_wrong_labels(shop):
    data = shop.pairs("dataset.skip_unreadable=true")
    shop.save("masks/val/01.png", np.full((48, 64), 9, np.uint8))
    with pytest.raises(DataError, match=r"01\.png"):
        list(data.val_dataloader())
