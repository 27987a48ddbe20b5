"""Trains a MobileNet-like network on torch.nn, then with the backend and save_memory()."""

import torch
from torch import Tensor, nn
from training import BATCH_SIZE, accuracy, load_data, parse_arguments, train

import torch_lrn_bn

WIDTH, EXPANSION = 16, 6


class InvertedResidual(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        wide = WIDTH * EXPANSION
        self.body = nn.Sequential(
            *(nn.Conv2d(WIDTH, wide, 1, bias=False), nn.BatchNorm2d(wide), nn.SiLU()),
            nn.Conv2d(wide, wide, 3, padding=1, groups=wide, bias=False),
            *(nn.BatchNorm2d(wide), nn.SiLU()),
            *(nn.Conv2d(wide, WIDTH, 1, bias=False), nn.BatchNorm2d(WIDTH)),
        )

    def forward(self, x: Tensor) -> Tensor:
        return x + self.body(x)


def network() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, WIDTH, 3, padding=1),
        *(InvertedResidual() for _ in range(3)),
        *(nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(WIDTH * 4 * 4, 10)),
    )


def main() -> None:
    arguments = parse_arguments(__doc__)
    training_set, held_out = load_data(arguments.data, arguments.device)
    images = training_set.images[:BATCH_SIZE]
    rows = torch_lrn_bn.compare(network().to(arguments.device), (images,)).rows
    for title, route in ("torch.nn", "stock"), ("save_memory", "backend + save_memory"):
        torch.manual_seed(arguments.seed)
        model = network().to(arguments.device)
        if title == "save_memory":
            model.compile(backend="torch_lrn_bn", options={"save_memory": True})
        train(model, training_set, arguments.epochs, title)
        correct, peak = accuracy(model, held_out), (rows[route].peak_bytes or 0) / 2**20
        print(f"{title:<12}  held-out accuracy {correct:.2%}  peak of a step {peak:.1f} MiB")


if __name__ == "__main__":
    main()
