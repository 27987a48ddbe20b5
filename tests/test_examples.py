"""Runs the examples as a user would."""

import gzip
import os
import re
import struct
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import torch_lrn_bn

EXAMPLES = Path(__file__).parents[1] / "examples"


def run_example(name, launcher=(), arguments=()):
    environment = {
        **os.environ,
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": str(Path(torch_lrn_bn.__file__).parents[1]),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    command = [sys.executable, *launcher, EXAMPLES / name, *arguments]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result


@pytest.fixture
def image_data(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    import image_data

    return image_data


def idx_bytes(values):
    header = struct.pack(f">3sB{values.dim()}I", b"\0\0\x08", values.dim(), *values.shape)
    return header + bytes(values.flatten().tolist())


def test_the_demo_learns_the_digits():
    result = run_example("train_classifier.py")
    lines = re.findall(r"(\S+) +held-out accuracy ([\d.]+)% +training time [\d.]+ s", result.stdout)
    assert [title for title, _ in lines] == ["torch_lrn_bn", "torch.nn"]
    assert all(float(accuracy) >= 97 for _, accuracy in lines)
    assert "100%|" in result.stderr  # The progress bar.


@pytest.mark.skipif(not torch.distributed.is_available(), reason="needs torch.distributed")
def test_two_processes_learn_the_digits():
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2"]
    on_loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    result = run_example("train_distributed.py", [*torchrun, *on_loopback])
    (accuracy,) = re.findall(r"2 processes +held-out accuracy ([\d.]+)%", result.stdout)
    assert float(accuracy) >= 97


def test_the_demo_compares_two_forms_of_one_network(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    from network import make_network

    ours, stock = make_network().double(), make_network(stock=True).double()
    stock.load_state_dict(ours.state_dict())
    images = torch.rand(5, 1, 28, 28, dtype=torch.float64)
    torch.testing.assert_close(ours(images), stock(images))


def test_training_in_less_memory():
    result = run_example("train_in_less_memory.py", arguments=["--epochs", "2"])
    rows = re.findall(r"accuracy ([\d.]+)% +peak of a step ([\d.]+) MiB", result.stdout)
    (_, stock_peak), (accuracy, peak) = (map(float, row) for row in rows)
    assert accuracy >= 90 and peak < 0.6 * stock_peak


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.slow
def test_training_under_a_cap():
    arguments = ["--side", "96", "--cap", "950", "--steps", "3"]
    output = run_example("train_under_a_cap.py", arguments=arguments).stdout
    first, _, last = map(float, re.findall(r"loss ([\d.]+)", output))
    assert "out of memory" in output and "allocate" in output and last < first


def test_gradients_by_hand():
    result = run_example("gradients_by_hand.py")
    assert result.stdout.startswith("gradcheck: True\ngradgradcheck: True\nx_backprop by hand")


def test_fashion_mnist_is_read_gzipped_or_not(image_data, tmp_path):
    images, labels = torch.randint(256, (3, 4, 5)), torch.tensor([9, 0, 4])
    for name, values in (("images-idx3", images), ("labels-idx1", labels)):
        (tmp_path / f"train-{name}-ubyte.gz").write_bytes(gzip.compress(idx_bytes(values)))
        (tmp_path / f"t10k-{name}-ubyte").write_bytes(idx_bytes(values))
    for split in image_data.load_fashion_mnist(tmp_path):
        torch.testing.assert_close(split, (images.unsqueeze(1) / 255, labels))


@pytest.mark.parametrize("content", [None, b"", b"<html>", idx_bytes(torch.arange(9))[:-1]])
def test_missing_or_damaged_data_is_explained(image_data, tmp_path, content):
    if content is not None:
        (tmp_path / "train-images-idx3-ubyte").write_bytes(content)
    with pytest.raises(SystemExit, match=r"(?s)train-images-idx3-ubyte.*--data takes"):
        image_data.load_fashion_mnist(tmp_path)
