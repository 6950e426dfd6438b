"""Train a classifier of points on two rings with Lightning on the lazy device."""

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from torch_lazy.integrations.lightning import LazyStrategy


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(2, 32), nn.GELU(), nn.Linear(32, 2))

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        points, labels = batch
        return nn.functional.cross_entropy(self.layers(points), labels)

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        points, labels = batch
        self.log("accuracy", (self.layers(points).argmax(1) == labels).float().mean())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=0.05)


def rings(count: int) -> DataLoader:
    labels = torch.randint(2, (count,))
    points = nn.functional.normalize(torch.randn(count, 2)) * (1 + labels[:, None])
    return DataLoader(TensorDataset(points, labels), batch_size=32)


def fit(**options) -> lightning.Trainer:
    torch.manual_seed(0)
    trainer = lightning.Trainer(max_epochs=3, logger=False, enable_checkpointing=False, **options)
    trainer.fit(Classifier(), rings(256), rings(64))
    return trainer


if __name__ == "__main__":
    print(f"Accuracy: {fit(strategy=LazyStrategy()).callback_metrics['accuracy']:.2f}")
