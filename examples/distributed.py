"""Data-parallel training: torchrun --nproc-per-node 2 examples/distributed.py [--fsdp]"""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.fsdp import fully_shard

import pathnet

device = torch.device("cpu")
if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()

x, labels = (tensor.to(device) for tensor in pathnet.data.load("digits")[:2])
penalty = pathnet.experiment_penalty(0.1, *x.shape)
x, labels = x[rank::ranks], labels[rank::ranks]

torch.manual_seed(0)
layer = pathnet.TwoLayerReLU(x.shape[1], width=2000, device=device)
model: torch.nn.Module = layer
if "--fsdp" in sys.argv:
    fully_shard(layer, mesh=dist.init_device_mesh(device.type, (ranks,)))
else:
    model = torch.nn.parallel.DistributedDataParallel(layer)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)

for _ in range(300):
    rows = torch.randint(len(x), (50,), device=device)
    y, norm = model(x[rows], return_path_norm=True)
    loss = F.mse_loss(y[:, 0], labels[rows])
    optimizer.zero_grad()
    # Gradients are averaged over ranks, so each adds the whole penalty, and it counts once.
    (loss + penalty * norm).backward()
    optimizer.step()

norm = layer.path_norm()  # every rank takes part
if rank == 0:
    print(f"loss {loss.item():.4f}  path norm {norm.item():.1f}")
dist.destroy_process_group()
