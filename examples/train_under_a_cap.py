"""Trains a 3D U-Net on a patch that stock cannot fit, with the process's memory capped (Linux)."""

import argparse
import re
import resource
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import torch_lrn_bn

WIDTHS = (16, 32, 64)
MIB = 2**20


def block(inputs: int, outputs: int) -> nn.Module:
    layers: list[nn.Module] = []
    for width in inputs, outputs, outputs:
        layers += nn.Conv3d(width, outputs, 3, padding=1), nn.GroupNorm(4, outputs), nn.SiLU()
    return nn.Sequential(*layers)


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.down = nn.ModuleList(map(block, (1, *WIDTHS), WIDTHS))
        wide, narrow = WIDTHS[:0:-1], WIDTHS[-2::-1]
        self.grow = nn.ModuleList(
            nn.ConvTranspose3d(a, b, 2, 2) for a, b in zip(wide, narrow, strict=True)
        )
        self.up = nn.ModuleList(map(block, narrow, narrow))
        self.head = nn.Conv3d(WIDTHS[0], 1, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for stage in self.down[:-1]:
            skips.append(stage(x))
            x = F.max_pool3d(skips[-1], 2)
        x = self.down[-1](x)
        for grow, stage in zip(self.grow, self.up, strict=True):
            x = stage(grow(x) + skips.pop())
        return self.head(x)


def ball_in_noise(side: int) -> tuple[Tensor, Tensor]:
    """A volume, and which of its voxels lie in the ball."""
    x, y, z = ((torch.linspace(-1, 1, side) - centre).square() for centre in torch.rand(3) - 0.5)
    inside = (x[:, None, None] + y[:, None] + z < 0.4)[None, None].float()
    return inside + torch.randn_like(inside), inside


def train(
    model: Callable[[Tensor], Tensor], optimizer: torch.optim.Optimizer, side: int, steps: int
) -> None:
    for step in range(steps):
        volume, inside = ball_in_noise(side)
        optimizer.zero_grad()
        loss = F.binary_cross_entropy_with_logits(model(volume), inside)
        loss.backward()
        optimizer.step()
        print(f"  step {step + 1}: loss {loss.item():.3f}", flush=True)


def cap_further_memory(size: int) -> None:
    status = Path("/proc/self/status").read_text()
    limit = 1024 * int(re.findall(r"VmData:\s*(\d+)", status)[0]) + size
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=112, help="of the patch; a multiple of 4")
    parser.add_argument("--cap", type=int, default=1500, help="MiB that the process may grow by")
    parser.add_argument("--steps", type=int, default=8)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    model = UNet()
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    # The rest is for the compiler, the optimizer, the data and the allocator's gaps.
    budget = f"{arguments.cap // 2} MiB"
    lean = torch.compile(model, backend="torch_lrn_bn", options={"memory_budget": budget})
    cap_further_memory(arguments.cap * MIB)

    print(f"The stock model, on {arguments.side}^3 voxels within {arguments.cap} MiB:")
    try:
        train(model, optimizer, arguments.side, steps=1)
    except RuntimeError as error:
        print(f"  out of memory: {error}")

    print(f"With a memory_budget of {budget}:")
    train(lean, optimizer, arguments.side, arguments.steps)
    print(*torch_lrn_bn.backend_report().plans)


if __name__ == "__main__":
    main()
