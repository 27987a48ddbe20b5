"""Public architectures with random weights. Each imports its library only when it is built."""

import os
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

Build = Callable[[], nn.Module]


def _torchvision(name: str, **options: Any) -> nn.Module:
    import torchvision

    return torchvision.models.get_model(name, **options)


def _frozen_resnet50() -> nn.Module:
    from torchvision.ops import FrozenBatchNorm2d

    return _torchvision("resnet50", norm_layer=FrozenBatchNorm2d)


def _alexnet_with_lrn() -> nn.Module:
    """torchvision leaves out the paper's LRN after each of the first two ReLUs."""
    model: Any = _torchvision("alexnet")
    for position in (5, 2):
        model.features.insert(position, nn.LocalResponseNorm(5, k=2))
    return model


def _timm(name: str) -> nn.Module:
    import timm

    return timm.create_model(name)


def _hugging_face(family: str, **options: Any) -> nn.Module:
    import transformers

    return getattr(transformers, f"{family}Model")(
        getattr(transformers, f"{family}Config")(**options)
    )


def _detr() -> nn.Module:
    import transformers

    backbone = transformers.ResNetConfig(out_features=["stage4"])
    return _hugging_face("Detr", backbone_config=backbone, encoder_layers=1, decoder_layers=1)


def _yolo(name: str) -> nn.Module:
    os.environ.setdefault("YOLO_OFFLINE", "true")
    from ultralytics.nn.tasks import DetectionModel

    return DetectionModel(f"{name}.yaml", verbose=False)


def _unet() -> nn.Module:
    from monai.networks.nets import BasicUNet

    return BasicUNet(
        spatial_dims=2, in_channels=3, features=(16, 16, 32, 64, 128, 16), norm="batch"
    )


_TORCHVISION = (
    *("resnet18", "resnet50", "resnext50_32x4d", "densenet121", "mobilenet_v2"),
    *("mobilenet_v3_large", "efficientnet_b0", "efficientnet_v2_s", "regnet_y_400mf"),
    *("shufflenet_v2_x1_0", "mnasnet1_0", "vgg11_bn"),
)
_TIMM = (
    *("mobilenetv2_100", "mobilenetv3_large_100", "efficientnet_b0", "regnety_004", "densenet121"),
    *("resnet50d", "resnetv2_50", "cspdarknet53", "ghostnet_100", "mobilevit_xxs", "xception41"),
    *("ese_vovnet19b_dw", "dla34"),
)
ARCHITECTURES: dict[str, Build] = {
    **{f"torchvision {name}": partial(_torchvision, name) for name in _TORCHVISION},
    "torchvision googlenet": partial(_torchvision, "googlenet", init_weights=True),
    "torchvision lraspp": partial(_torchvision, "lraspp_mobilenet_v3_large", weights_backbone=None),
    "torchvision frozen resnet50": _frozen_resnet50,
    "torchvision alexnet with LRN": _alexnet_with_lrn,
    **{f"timm {name}": partial(_timm, name) for name in _TIMM},
    **{
        f"transformers {family}": partial(_hugging_face, family)
        for family in ("ResNet", "MobileNetV1", "MobileNetV2", "RegNet")
    },
    "transformers Detr": _detr,
    **{f"ultralytics {name}": partial(_yolo, name) for name in ("yolov5n", "yolov8n", "yolo11n")},
    "monai BasicUNet": _unet,
}


def tensors_in(output: Any) -> Iterator[Tensor]:
    if isinstance(output, Tensor):
        yield output
    elif isinstance(output, Mapping | list | tuple):
        for item in output.values() if isinstance(output, Mapping) else output:
            yield from tensors_in(item)


def loss_of(output: Any) -> Tensor:
    """Cheap, and reaches every output."""
    return torch.stack([y.square().mean() for y in tensors_in(output) if y.requires_grad]).sum()
