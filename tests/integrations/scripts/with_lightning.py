"""Trains up to some epoch, from the checkpoint if there is one, and then saves over it."""

import os
import sys

import lightning
import torch


class Regression(lightning.LightningModule):
    def __init__(self, width):
        super().__init__()
        self.save_hyperparameters()
        layers = torch.nn.Linear(width, width), torch.nn.BatchNorm1d(width)
        self.layers, self.losses = torch.nn.Sequential(*layers, torch.nn.Linear(width, width)), []

    def training_step(self, batch):
        loss = (self.layers(batch) - batch).square().mean()
        self.losses.append(loss.item())
        return loss

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters())
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


checkpoint, epochs, output = sys.argv[1:]
lightning.seed_everything(0)
model, batches = Regression(1024), torch.utils.data.DataLoader(torch.randn(8, 1024), 4)
trainer = lightning.Trainer(
    accelerator="cpu", max_epochs=int(epochs), logger=False, enable_checkpointing=False
)
trainer.fit(model, batches, ckpt_path=checkpoint if os.path.exists(checkpoint) else None)
trainer.save_checkpoint(checkpoint)
reloaded = Regression.load_from_checkpoint(checkpoint).eval()
results = {"losses": model.losses, "optimizer": trainer.optimizers[0].state_dict()}
torch.save({**results, "model": reloaded.state_dict()}, output)
