"""torchvision's SSDLite, whose recipe synchronises BatchNorm over eight GPUs, on pictures of rectangles."""

import torch
from torchvision.models.detection import ssdlite320_mobilenet_v3_large

import wholebatch as wb  # new

device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
torch.manual_seed(0)
images, targets = [], []
for index in range(8):
    (x, y), image = torch.randint(48, (2,)).tolist(), torch.rand(3, 96, 96 + 8 * index) / 4
    image[index % 2, y : y + 48, x : x + 48] = 1
    boxes, labels = torch.tensor([[x, y, x + 48.0, y + 48]]), torch.tensor([1 + index % 2])
    images.append(image.to(device))
    targets.append({"boxes": boxes.to(device), "labels": labels.to(device)})

# --8<-- [start:recipe]
model = ssdlite320_mobilenet_v3_large(num_classes=3, weights_backbone=None).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.005, momentum=0.9)
with wb.exact(model, memory=0.25):  # new
    for _ in range(4):
        loss = sum(model(images, targets).values())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"loss {loss.item():.4f}")
# --8<-- [end:recipe]

print(wb.explain(model))
