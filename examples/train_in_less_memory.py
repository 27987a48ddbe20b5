"""Trains a MobileNet-like network on torch.nn, then with the backend and save_memory()."""

from contextlib import nullcontext
from itertools import accumulate

import torch
from image_data import Split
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


class Network(nn.Module):
    def __init__(self, saves_memory: bool) -> None:
        super().__init__()
        self.context = torch_lrn_bn.save_memory if saves_memory else nullcontext
        layers = nn.Sequential(
            nn.Conv2d(1, WIDTH, 3, padding=1),
            *(InvertedResidual() for _ in range(3)),
            *(nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(WIDTH * 4 * 4, 10)),
        )
        self.layers = torch.compile(layers, backend="torch_lrn_bn", disable=not saves_memory)

    def forward(self, images: Tensor) -> Tensor:
        with self.context():  # around the forward pass only
            return self.layers(images)


def peak_mebibytes(model: nn.Module, data: Split) -> float:
    """The most that a forward and a backward pass hold at once, from torch's allocator."""
    images = data.images[:BATCH_SIZE]
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        model.train()(images).sum().backward()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns()))) / 2**20


def main() -> None:
    arguments = parse_arguments(__doc__)
    training_set, held_out = load_data(arguments.data, arguments.device)
    for title, saves_memory in (("torch.nn", False), ("save_memory", True)):
        torch.manual_seed(arguments.seed)
        model = Network(saves_memory).to(arguments.device)
        train(model, training_set, arguments.epochs, title)
        correct, peak = accuracy(model, held_out), peak_mebibytes(model, training_set)
        print(f"{title:<12}  held-out accuracy {correct:.2%}  peak of a step {peak:.1f} MiB")


if __name__ == "__main__":
    main()
