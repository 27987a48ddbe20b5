"""The recipes of docs/trainers.md. Run them with `make survey`."""

import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from peaks import peak_bytes
from torch import nn
from torchvision.models import resnet18
from torchvision.utils import save_image

import torch_lrn_bn

PAGE = Path(__file__).parents[2] / "docs" / "trainers.md"
SMALL = "epochs=1, imgsz=64, batch=2, workers=0, plots=False, amp=False"
pytestmark = pytest.mark.filterwarnings("error:save_memory")


def recipe_for(trainer):
    return re.search(rf"\*\*{trainer}.*?```py\n(.*?)```", PAGE.read_text(), re.DOTALL)[1]


def follow(trainer, /, **names):
    torch.compiler.reset()
    names["torch_lrn_bn"] = torch_lrn_bn
    exec(recipe_for(trainer), names)
    return names


def outputs_computed_again(run):
    with torch.profiler.profile() as profile:
        run()
    forward = [event for event in profile.events() if event.name.startswith("torch_lrn_bn::")]
    return sum(event.name.endswith("_output") and is_in_backward(event) for event in forward)


def is_in_backward(event):
    return event is not None and ("Backward" in event.name or is_in_backward(event.cpu_parent))


LIGHTNING = """
import sys, lightning, torch, torch_lrn_bn
from torchvision.models import resnet18

class YourModule(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = resnet18()

    def training_step(self, batch):
        return self.network(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-3)

    def on_train_end(self):
        saved = sum(plan.saved for plan in torch_lrn_bn.backend_report().plans)
        print(f"saved {saved}", flush=True)  # in one piece, as the ranks share the pipe

RECIPE
if __name__ == "__main__":
    options = dict(strategy=sys.argv[1], devices=int(sys.argv[2]), accelerator="cpu", logger=False)
    trainer = lightning.Trainer(max_steps=1, enable_progress_bar=False, **options)
    trainer.fit(Module(), torch.utils.data.DataLoader(torch.randn(4, 3, 64, 64), batch_size=2))
"""


@pytest.mark.parametrize(("strategy", "devices"), [("auto", 1), ("ddp_spawn", 2)])
def test_lightning(tmp_path, strategy, devices):
    (tmp_path / "train.py").write_text(LIGHTNING.replace("RECIPE", recipe_for("Lightning")))
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1"}
    command = [sys.executable, "train.py", strategy, str(devices)]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert len(re.findall(r"saved [1-9]", done.stdout)) == devices, done.stdout


def test_hugging_faces_trainer(tmp_path):
    import transformers

    config = transformers.ResNetConfig(depths=[1, 1], hidden_sizes=[16, 32])
    names = {
        "Trainer": transformers.Trainer,
        "model": transformers.ResNetForImageClassification(config),
        "arguments": transformers.TrainingArguments(tmp_path, max_steps=1, report_to="none"),
        "dataset": [{"pixel_values": torch.randn(3, 384, 384), "labels": 1}] * 8,
    }
    assert outputs_computed_again(lambda: follow("Hugging Face", **names)) >= 5
    (checkpoint,) = tmp_path.glob("checkpoint-*")
    loaded = type(names["model"]).from_pretrained(checkpoint)
    torch.testing.assert_close(loaded.state_dict(), names["model"].state_dict())


def test_accelerate():
    from accelerate import Accelerator

    model, accelerator = resnet18(), Accelerator()
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    model = follow("accelerate", model=model, optimizer=optimizer, accelerator=accelerator)["model"]
    x = torch.randn(8, 3, 128, 128)
    assert outputs_computed_again(lambda: accelerator.backward(model(x).sum())) >= 5


def test_monai_saves_as_much_on_meta_tensors():
    from monai.data import MetaTensor
    from monai.losses import DiceLoss
    from monai.networks.nets import BasicUNet

    images, labels = torch.randn(2, 1, 128, 128), torch.rand(2, 2, 128, 128).round()

    def peak(wrap, follows=True):
        network = BasicUNet(2)
        names = {"network": network, "images": wrap(images), "labels": wrap(labels)}
        if follows:
            return peak_bytes(lambda: follow("MONAI", DiceLoss=DiceLoss, **names))
        return peak_bytes(lambda: network(names["images"]).sum().backward())

    assert peak(MetaTensor) <= 1.01 * peak(nn.Identity()) < 0.9 * peak(MetaTensor, follows=False)


def test_the_backend_warns_that_it_leaves_meta_tensors():
    from monai.data import MetaTensor
    from monai.networks.nets import BasicUNet

    torch.compiler.reset()
    torch_lrn_bn.backend_report(clear=True)
    compiled = torch.compile(BasicUNet(2, norm="batch"), backend="torch_lrn_bn")
    with pytest.warns(UserWarning, match="leaves every norm that is given a MetaTensor"):
        compiled(MetaTensor(torch.randn(2, 1, 32, 32)))
    assert "18 normalization layers: 0 converted" in str(torch_lrn_bn.backend_report(clear=True))


def test_ultralytics_trains_through_the_backend_and_saves_a_plain_checkpoint(tmp_path):
    for folder in "images", "labels", "Ultralytics":
        (tmp_path / folder).mkdir()
    (tmp_path / "Ultralytics" / "Arial.ttf").touch()  # or it would be downloaded
    for index in range(4):
        save_image(torch.rand(3, 64, 64), tmp_path / "images" / f"{index}.png")
        (tmp_path / "labels" / f"{index}.txt").write_text("0 0.5 0.5 0.4 0.4")
    (tmp_path / "data.yaml").write_text(f"{{path: {tmp_path}, train: images, val: images, nc: 1}}")

    recipe = recipe_for("Ultralytics")
    program = recipe.replace('data="data.yaml"', f'data="data.yaml", {SMALL}, project="{tmp_path}"')
    program += "import torch_lrn_bn; print('fused', len(torch_lrn_bn.backend_report().fused))"
    environment = os.environ | {"YOLO_OFFLINE": "true", "YOLO_CONFIG_DIR": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, "-c", program],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert int(done.stdout.split("fused")[-1]) >= 77
    (checkpoint,) = tmp_path.rglob("last.pt")
    with zipfile.ZipFile(checkpoint) as archive:
        assert not any(b"torch_lrn_bn" in archive.read(name) for name in archive.namelist())
