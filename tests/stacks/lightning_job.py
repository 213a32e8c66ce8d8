"""Trains with Lightning's DDP strategy. test_lightning.py checks the files that it writes."""

import sys

import lightning
import torch
from torch import nn

from flopsx.integrations.lightning import FlopsxCallback
from tests.distributed.launch import serve
from tests.helpers import linear


class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(9, 8), linear()

    def training_step(self, ids):
        return self.head(self.embedding(ids)).square().mean()

    def validation_step(self, ids):
        self.head(self.embedding(ids))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def main():
    """Each rank takes four steps of two batches of two sequences, and validates on as many."""
    data = torch.utils.data.DataLoader(torch.ones(32, 5, dtype=torch.long), batch_size=2)
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_epochs=1,
        accumulate_grad_batches=2,
        gradient_clip_val=1.0,
        logger=False,
        enable_checkpointing=False,
        callbacks=[FlopsxCallback(sys.argv[1])],
    )
    trainer.fit(Task(), data, data)
    return trainer.global_step


if __name__ == "__main__":
    serve(main)
