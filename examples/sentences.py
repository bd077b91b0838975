"""sentence-transformers, with every other pair in a large batch as a negative. The plain loss serves: it needs no
cache."""

import tempfile

import torch
from datasets import Dataset
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer, SentenceTransformerTrainingArguments
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
from transformers import BertConfig, BertModel, BertTokenizer

import wholebatch as wb
from wholebatch.integrations.transformers import WholeBatchCallback  # new

torch.manual_seed(0)
words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *(f"w{i}" for i in range(128))]
texts = [" ".join([words[5 + i]] * (20 + i % 9)) for i in range(128)]
data = Dataset.from_dict({"anchor": texts[:64], "positive": texts[64:]})
folder = tempfile.mkdtemp(dir=".")  # in place of a pretrained model's name
BertTokenizer({word: i for i, word in enumerate(words)}).save_pretrained(folder)
sizes = {"hidden_size": 32, "intermediate_size": 128, "num_hidden_layers": 3, "num_attention_heads": 2}
BertModel(
    BertConfig(vocab_size=len(words), hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0, **sizes)
).save_pretrained(folder)

# --8<-- [start:recipe]
model = SentenceTransformer(folder)
arguments = SentenceTransformerTrainingArguments(
    tempfile.mkdtemp(dir="."),
    per_device_train_batch_size=64,  # as many negatives as you like
    learning_rate=1e-2,
    max_steps=5,
    logging_steps=1,
    report_to=[],
    disable_tqdm=True,
)
trainer = SentenceTransformerTrainer(model, arguments, data, data, MultipleNegativesRankingLoss(model))
trainer.add_callback(WholeBatchCallback(memory=0.25))  # new
trainer.train()
# --8<-- [end:recipe]

print(*(f"loss {entry['loss']:.4f}" for entry in trainer.state.log_history if "loss" in entry), sep="\n")
print(wb.explain(model))
