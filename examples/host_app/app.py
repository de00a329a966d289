"""A Hydra app with its own model and Trainer, which takes only its data from seglab.

python app.py seglab/tiling=on seglab.batch_size=2 devices=2
"""

import hydra
import pytorch_lightning as pl
import torch
from torch import nn

from seglab.config.data import build_datamodule


class Segmenter(pl.LightningModule):
    """Two convolutions. After each epoch, it prints how many distinct images it saw."""

    def __init__(self, classes, ignore_label):
        super().__init__()
        self.net = nn.Sequential(
            nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, classes, 1)
        )
        self.loss = nn.CrossEntropyLoss(ignore_index=ignore_label)
        self.brightness = []

    def training_step(self, batch):
        self.brightness += batch["image"].mean(dim=(1, 2, 3)).tolist()
        return self.loss(self.net(batch["image"]), batch["mask"])

    def validation_step(self, batch):
        loss = self.loss(self.net(batch["image"]), batch["mask"])
        self.log("val_loss", loss, batch_size=len(batch["image"]), sync_dist=True)

    def on_train_epoch_end(self):
        seen = torch.tensor(self.brightness)
        self.brightness = []
        everyone = self.all_gather(seen).flatten()
        self.print(
            f"epoch {self.current_epoch}: {len(everyone)} images, "
            f"{len(everyone.unique())} different, mean {everyone.mean():.5f}"
        )

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)


@hydra.main(config_path=".", config_name="config", version_base="1.3")
def main(config):
    data = build_datamodule(config.seglab)
    model = Segmenter(data.labels.num_classes, data.labels.ignore_label)
    pl.Trainer(max_epochs=config.epochs, devices=config.devices).fit(model, data)


if __name__ == "__main__":
    main()
