"""Ultralytics' own trainer, with its EMA, on pictures of rectangles."""

import os
import tempfile
from pathlib import Path

import torch
from torchvision.utils import save_image

import wholebatch as wb  # new

os.environ["YOLO_OFFLINE"] = "1"  # no telemetry, and no downloads
from ultralytics import YOLO

folder = Path(tempfile.mkdtemp(dir="."))
(folder / "images").mkdir(), (folder / "labels").mkdir()
for index in range(16):
    (x, y), picture = torch.randint(32, (2,)).tolist(), torch.rand(3, 64, 64) / 4
    picture[index % 2, y : y + 32, x : x + 32] = 1
    save_image(picture, folder / "images" / f"{index}.png")
    (folder / "labels" / f"{index}.txt").write_text(f"{index % 2} {(x + 16) / 64} {(y + 16) / 64} 0.5 0.5")
(folder / "data.yaml").write_text(f"path: {folder.resolve()}\ntrain: images\nval: images\nnames: [red, green]")

# --8<-- [start:recipe]
model = YOLO("yolo11n.yaml")
# The trainer builds a network of its own, so the block opens from a callback.
blocks = []  # new
model.add_callback("on_train_start", lambda t: blocks.append(wb.exact(t.model, memory=0.5).open()))  # new
model.add_callback("on_train_end", lambda t: blocks.pop().close())  # new
# `nbs` is the batch that Ultralytics accumulates up to. Equal to `batch`, it turns that off.
model.train(data=folder / "data.yaml", batch=16, nbs=16, imgsz=128, epochs=3, project=folder.resolve(), plots=False)
# --8<-- [end:recipe]

print(wb.explain(model.trainer.model))
