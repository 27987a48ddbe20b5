"""The recipe of docs/deploying.md for Ultralytics' trainer. Run it with `make survey`."""

import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import torch
from torchvision.utils import save_image

PAGE = Path(__file__).parents[2] / "docs" / "deploying.md"
SMALL = "epochs=1, imgsz=64, batch=2, workers=0, plots=False, amp=False"


def test_ultralytics_trains_through_the_backend_and_saves_a_plain_checkpoint(tmp_path):
    for folder in "images", "labels", "Ultralytics":
        (tmp_path / folder).mkdir()
    (tmp_path / "Ultralytics" / "Arial.ttf").touch()  # or it would be downloaded
    for index in range(4):
        save_image(torch.rand(3, 64, 64), tmp_path / "images" / f"{index}.png")
        (tmp_path / "labels" / f"{index}.txt").write_text("0 0.5 0.5 0.4 0.4")
    (tmp_path / "data.yaml").write_text(f"{{path: {tmp_path}, train: images, val: images, nc: 1}}")

    recipe = re.search(r"```py\n(from ultralytics.*?)```", PAGE.read_text(), re.DOTALL)[1]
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
