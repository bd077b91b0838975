"""LoRA fine-tuning with PEFT, of a small Llama that learns to count."""

import tempfile

import torch
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

import wholebatch as wb
from wholebatch.integrations.transformers import WholeBatchCallback  # new

torch.manual_seed(0)
data = [dict.fromkeys(("input_ids", "labels"), (torch.arange(128) + i) % 16) for i in range(16)]
sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
config = LlamaConfig(vocab_size=512, initializer_range=0.1, **sizes)  # in place of a pretrained model

# --8<-- [start:recipe]
model = get_peft_model(LlamaForCausalLM(config), LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM"))
arguments = TrainingArguments(
    tempfile.mkdtemp(dir="."),
    per_device_train_batch_size=16,  # with no gradient_accumulation_steps, and no checkpointing to turn on
    learning_rate=2e-2,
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
