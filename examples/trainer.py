"""transformers' Trainer, on a ResNet that tells red pictures from green ones."""

import tempfile

import torch
from transformers import ResNetConfig, ResNetForImageClassification, Trainer, TrainingArguments

import wholebatch as wb
from wholebatch.integrations.transformers import WholeBatchCallback  # new

torch.manual_seed(0)
data = [
    {"pixel_values": torch.randn(3, 96, 96) + torch.eye(3)[i % 2, :, None, None], "labels": i % 2} for i in range(32)
]
config = ResNetConfig(embedding_size=16, hidden_sizes=[32, 64, 128], depths=[2, 2, 2], num_labels=2)

# --8<-- [start:recipe]
model = ResNetForImageClassification(config)
arguments = TrainingArguments(
    tempfile.mkdtemp(dir="."),
    per_device_train_batch_size=8 * 4,  # the recipe's 8 GPUs with 4 images each, and no gradient_accumulation_steps
    learning_rate=1e-3,
    max_steps=5,
    logging_steps=1,
    report_to=[],
    disable_tqdm=True,
)
trainer = Trainer(model, arguments, train_dataset=data, eval_dataset=data)
trainer.add_callback(WholeBatchCallback(memory=0.25))  # new
trainer.train()
# --8<-- [end:recipe]

print(*(f"loss {entry['loss']:.4f}" for entry in trainer.state.log_history if "loss" in entry), sep="\n")
print(wb.explain(model))
