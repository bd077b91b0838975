"""A pipeline with one stage per rank, whose BatchNorm updates once per batch rather than once per micro-batch.

torchrun --nproc-per-node 2 examples/pipeline.py
"""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

import wholebatch as wb


def main():
    gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if gpus else torch.device("cpu")
    dist.init_process_group("nccl" if gpus else "gloo", device_id=device if gpus else None)
    rank, stages = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)

    module = wb.convert(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Tanh()).to(device))
    schedule = Schedule1F1B(PipelineStage(module, rank, stages, device), n_microbatches=4, loss_fn=nn.MSELoss())
    optimizer = torch.optim.SGD(module.parameters(), lr=0.5)
    for step in range(5):
        x, losses = torch.randn(32, 8, device=device), []
        with wb.accumulate(module):
            schedule.step(*([x] if rank == 0 else []), target=x.tanh(), losses=losses)
        optimizer.step()
        optimizer.zero_grad()
        if rank == stages - 1:
            print(f"step {step + 1}: loss {torch.stack(losses).mean():.3f}, updates {module[1].num_batches_tracked}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
