"""Train a wide network with the path-norm penalty, in a plain PyTorch loop."""

import torch
import torch.nn.functional as F

import pathnet

STEPS, BATCH = 1000, 100
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)

# 8×8 digits, labelled 0 for 0–4 and 1 for 5–9.
x, labels, x_test, test_labels = (tensor.to(device) for tensor in pathnet.data.load("digits"))
n, d = x.shape

layer = pathnet.TwoLayerReLU(d, width=10_000, device=device)
penalty = pathnet.experiment_penalty(0.1, n, d)
optimizer = torch.optim.Adam(layer.parameters(), lr=1e-3)
schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [STEPS * 7 // 10, STEPS * 9 // 10])

for step in range(1, STEPS + 1):
    rows = torch.randint(n, (BATCH,), device=device)

    # One pass over the weights gives both the output and the norm.
    y, norm = layer(x[rows], return_path_norm=True)
    loss = F.mse_loss(y[:, 0], labels[rows])

    optimizer.zero_grad()
    (loss + penalty * norm).backward()
    optimizer.step()
    schedule.step()

    if step % 250 == 0:
        print(f"step {step:5}  loss {loss.item():.4f}  path norm {norm.item():.1f}")

with torch.no_grad():
    right = (layer(x_test)[:, 0] > 0.5) == test_labels
print(f"test accuracy {right.float().mean():.1%} on the {pathnet.backend_for(x)} back end")
