"""A Conformer with CTC, on padded sounds. The padding stays out of BatchNorm's statistics."""

import torch
from transformers import Wav2Vec2ConformerConfig, Wav2Vec2ConformerForCTC

import wholebatch as wb  # new

device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
torch.manual_seed(0)
labels, lengths = torch.randint(1, 8, (16, 4), device=device), torch.randint(2000, 4001, (16, 1), device=device)
time = torch.arange(4000, device=device)
heard = time < lengths
sounds = torch.sin(labels.gather(1, (4 * time // lengths).clamp(max=3)) * time / 8) * heard  # a tone for each label
config = Wav2Vec2ConformerConfig(
    vocab_size=8, hidden_size=32, num_hidden_layers=3, num_attention_heads=2, intermediate_size=64, layerdrop=0.0,
    conv_dim=(16, 16), conv_stride=(8, 4), conv_kernel=(16, 8), num_conv_pos_embeddings=4, mask_time_prob=0.0,
    ctc_loss_reduction="mean",
)  # fmt: skip

# --8<-- [start:recipe]
model = Wav2Vec2ConformerForCTC(config).to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
wb.convert(model)  # new
with wb.exact(model, memory=0.5):  # new
    for _ in range(5):
        # BatchNorm sees fewer frames than the sound has samples, so its mask is a function of its input.
        with wb.masked(model, lambda path, x: time[: x.shape[2]] < lengths * x.shape[2] // len(time)):  # new
            loss = model(sounds, attention_mask=heard.long(), labels=labels).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"loss {loss.item():.4f}")
# --8<-- [end:recipe]

print(wb.explain(model))
