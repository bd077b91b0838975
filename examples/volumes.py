"""MONAI's SegResNet on whole volumes, with no cropping to train and no sliding window to predict."""

import tempfile

import torch
import torch.nn.functional as F
from monai.losses import DiceCELoss
from monai.networks.nets import SegResNet

import wholebatch as wb  # new

device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
torch.manual_seed(0)
volume = F.interpolate(torch.randn(1, 1, 8, 2, 2), (96, 16, 16), mode="trilinear").to(device)
labels, criterion = (volume > 0).long(), DiceCELoss(to_onehot_y=True, softmax=True)
folder = tempfile.mkdtemp(dir=".") if volume.is_cpu else None  # a GPU spills to host memory

# --8<-- [start:recipe]
model = SegResNet(blocks_down=(1, 1, 1), blocks_up=(1, 1)).to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
with wb.exact(model, memory=0.25, spill=folder):  # new
    for _ in range(4):
        loss = criterion(model(volume), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"loss {loss.item():.4f}")
    with torch.no_grad():
        prediction = model.eval()(volume).argmax(1)
# --8<-- [end:recipe]

print(wb.explain(model))
