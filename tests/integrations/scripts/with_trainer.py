"""Trains for four steps, or resumes from the checkpoint of the second."""

import sys

import torch
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments, set_seed

base, folder, checkpoint, output = sys.argv[1:]
set_seed(0)
model = AutoModelForCausalLM.from_pretrained(base, attention_dropout=0.1)
samples = [{"input_ids": row, "labels": row} for row in torch.randint(256, (16, 16))]
arguments = TrainingArguments(
    folder,
    max_steps=4,
    save_steps=2,
    logging_steps=1,
    per_device_train_batch_size=2,
    use_cpu=True,
    report_to=[],
)
trainer = Trainer(model, arguments, train_dataset=samples)
trainer.train(resume_from_checkpoint=checkpoint or None)
losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
results = {"losses": losses, "optimizer": trainer.optimizer.state_dict()}
torch.save({**results, "model": model.state_dict()}, output)
