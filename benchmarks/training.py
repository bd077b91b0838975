"""What the training experiments share: Zalando Research's Fashion-MNIST, and runs spread over the cores."""

import argparse
import gzip
import multiprocessing
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from tqdm import tqdm

FILES = [f"{part}-{kind}-ubyte.gz" for part in ("train", "t10k") for kind in ("images-idx3", "labels-idx1")]


def arguments(description, steps):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--steps", type=int, default=steps)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    if missing := [file for file in FILES if not (options.data / file).exists()]:
        sys.exit(
            f"{options.data} lacks {missing[0]}. Install Debian's dataset-fashion-mnist, or name a folder with --data."
        )
    return options


def load(folder):
    """Training images and labels, then test images and labels."""
    for file in FILES:
        data = torch.frombuffer(bytearray(gzip.decompress((folder / file).read_bytes())), dtype=torch.uint8)
        yield data[16:].view(-1, 1, 28, 28) if "images" in file else data[8:].long()


def scaled(images):
    return (images / 255 - 0.286) / 0.353


def over_seeds(train, settings, options):
    """For each of `settings`, the results of `train(*setting, seed, steps, folder)`, on one core each."""
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(mp_context=spawn, initializer=torch.set_num_threads, initargs=(1,)) as pool:
        jobs = {
            setting: [pool.submit(train, *setting, seed, options.steps, options.data) for seed in range(options.seeds)]
            for setting in settings
        }
        return {setting: [job.result() for job in runs] for setting, runs in tqdm(jobs.items())}


def with_range(results):
    return f"{statistics.mean(results):.1f} ({min(results):.1f} to {max(results):.1f})"
