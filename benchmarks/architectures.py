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


def _monai(name: str, **options: Any) -> nn.Module:
    from monai.networks import nets

    return getattr(nets, name)(**options)


def _diffusers(name: str, **options: Any) -> nn.Module:
    import diffusers

    model = getattr(diffusers, name)(**options)
    return _AtOneTimestep(model) if "UNet" in name else model


class _AtOneTimestep(nn.Module):
    def __init__(self, unet: nn.Module) -> None:
        super().__init__()
        self.unet = unet

    def forward(self, x: Tensor) -> Any:
        return self.unet(x, torch.full((len(x),), 500, device=x.device))


class _UnderAutocast(nn.Sequential):
    def forward(self, input: Tensor) -> Any:
        with torch.autocast(input.device.type, torch.bfloat16):
            return super().forward(input)


def _detector(**options: Any) -> Any:
    """Faster R-CNN with frozen batch norms, and with the stem and the first stage frozen."""
    from torchvision.models.detection import FasterRCNN
    from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

    backbone = resnet_fpn_backbone(backbone_name="resnet50", weights=None, trainable_layers=3)
    for name, buffer in backbone.named_buffers():
        if name.endswith("bn3.weight"):  # or random weights overflow
            buffer.fill_(0.1)
    return FasterRCNN(backbone, 91, **options)


class _WithBoxes(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.detector = _detector(min_size=512, max_size=512, box_batch_size_per_image=128)

    def forward(self, x: Tensor) -> Any:
        boxes = x.new_tensor([[30, 40, 200, 300], [250, 100, 480, 420]])
        return self.detector(list(x), [{"boxes": boxes, "labels": torch.tensor([1, 2])}] * len(x))


def _conformer_convolutions() -> nn.Module:
    """The convolution modules of twelve layers."""
    from transformers import Wav2Vec2ConformerConfig
    from transformers.models.wav2vec2_conformer import modeling_wav2vec2_conformer as modeling

    config = Wav2Vec2ConformerConfig(hidden_size=256)
    modules = (modeling.Wav2Vec2ConformerConvolutionModule(config) for _ in range(12))
    return nn.Sequential(*map(_Residual, modules))


def _sam_neck() -> nn.Module:
    from transformers.models.sam import modeling_sam

    return modeling_sam.SamVisionNeck(modeling_sam.SamVisionConfig(hidden_size=64))


def _smp_unet() -> nn.Module:
    import segmentation_models_pytorch as smp

    return smp.Unet("resnet18", encoder_weights=None)


def _unit(convolution: nn.Module, channels: int) -> list[nn.Module]:
    return [convolution, nn.InstanceNorm2d(channels), nn.ReLU(inplace=True)]


class _Residual(nn.Sequential):
    def forward(self, input: Tensor) -> Tensor:
        return input + super().forward(input)


def _cyclegan_generator() -> nn.Module:
    """That of Zhu et al. (2017), with nine residual blocks."""

    def reflecting(inputs: int, outputs: int, size: int) -> nn.Module:
        return nn.Conv2d(inputs, outputs, size, padding=size // 2, padding_mode="reflect")

    layers = _unit(reflecting(3, 64, 7), 64)
    for width in 128, 256:
        layers += _unit(nn.Conv2d(width // 2, width, 3, 2, 1), width)
    for _ in range(9):
        first, second = (_unit(reflecting(256, 256, 3), 256) for _ in range(2))
        layers.append(_Residual(*first, *second[:2]))
    for width in 128, 64:
        layers += _unit(nn.ConvTranspose2d(2 * width, width, 3, 2, 1, 1), width)
    return nn.Sequential(*layers, reflecting(64, 3, 7), nn.Tanh())


_VOLUMES = {"spatial_dims": 3, "in_channels": 1, "out_channels": 2}
_WIDTHS = (64, 128, 256)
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
# MONAI's have their defaults, but for the sizes that it requires.
WITHOUT_BATCH_NORM: dict[str, Build] = {
    "monai UNet": partial(
        _monai, "UNet", **_VOLUMES, channels=(16, 32, 64, 128, 256), strides=(2,) * 4
    ),
    "monai DynUNet": partial(
        _monai,
        "DynUNet",
        **_VOLUMES,
        kernel_size=(3,) * 4,
        strides=(1, 2, 2, 2),
        upsample_kernel_size=(2,) * 3,
    ),
    "monai SegResNet": partial(_monai, "SegResNet"),
    "diffusers UNet2DModel": partial(
        _diffusers, "UNet2DModel", block_out_channels=(32, 64, 64, 128)
    ),
    "diffusers AutoencoderKL": partial(
        _diffusers,
        "AutoencoderKL",
        block_out_channels=_WIDTHS,
        down_block_types=("DownEncoderBlock2D",) * 3,
        up_block_types=("UpDecoderBlock2D",) * 3,
    ),
    "CycleGAN generator": _cyclegan_generator,
    "timm resnetv2_50d_gn": partial(_timm, "resnetv2_50d_gn"),
}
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
    "smp Unet": _smp_unet,
    **WITHOUT_BATCH_NORM,
}
# Models that keep much else for backward than the outputs of norms.
HUNGRY: dict[str, Build] = {
    "torchvision Faster R-CNN": _WithBoxes,
    "torchvision Faster R-CNN's backbone": lambda: _detector().backbone,
    "torchvision convnext_tiny": partial(_torchvision, "convnext_tiny"),
    "timm convnextv2_nano": partial(_timm, "convnextv2_nano"),
    "monai MedNeXt": partial(_monai, "MedNeXt", init_filters=16, kernel_size=3),
    "diffusers AutoencoderKLWan": partial(_diffusers, "AutoencoderKLWan", base_dim=32),
    "transformers Conformer's convolutions": _conformer_convolutions,
    "diffusers UNet2DModel, bfloat16": lambda: _UnderAutocast(
        ARCHITECTURES["diffusers UNet2DModel"]()
    ),
}
_DC_AE_BLOCKS = ("ResBlock", "ResBlock", "EfficientViTBlock")
# With layer norm, RMS norm or GRN, and the shape of a small input.
OVER_CHANNELS: dict[str, tuple[Build, tuple[int, ...]]] = {
    "torchvision convnext_tiny": (HUNGRY["torchvision convnext_tiny"], (2, 3, 64, 64)),
    "timm convnextv2_atto": (partial(_timm, "convnextv2_atto"), (2, 3, 64, 64)),
    "transformers ConvNextV2": (
        partial(_hugging_face, "ConvNextV2", depths=[1] * 4),
        (2, 3, 64, 64),
    ),
    "monai MedNeXt with GRN": (
        partial(
            _monai,
            "MedNeXt",
            init_filters=8,
            kernel_size=3,
            global_resp_norm=True,
            blocks_down=(1, 1),
            blocks_up=(1, 1),
        ),
        (2, 1, 16, 16, 16),
    ),
    "transformers SAM's neck": (_sam_neck, (2, 16, 16, 64)),
    "diffusers DC-AE": (
        partial(
            _diffusers,
            "AutoencoderDC",
            **{f"{half}_block_types": _DC_AE_BLOCKS for half in ("encoder", "decoder")},
            **{f"{half}_block_out_channels": (32, 64, 64) for half in ("encoder", "decoder")},
            **{f"{half}_layers_per_block": (1, 1, 1) for half in ("encoder", "decoder")},
            **{f"{half}_qkv_multiscales": ((), (), (5,)) for half in ("encoder", "decoder")},
        ),
        (2, 3, 32, 32),
    ),
    "diffusers AutoencoderKLWan": (HUNGRY["diffusers AutoencoderKLWan"], (1, 3, 5, 16, 16)),
}
_VOLUME, _IMAGE = (2, 1, 64, 64, 64), (2, 3, 128, 128)
# The input of a timed step, where that is not 16 of ImageNet's.
SHAPES = {
    name: _VOLUME if "monai" in name else _IMAGE
    for name in WITHOUT_BATCH_NORM
    if "timm" not in name
} | {
    "monai UNet": (2, 1, 96, 96, 96),  # as in MONAI's tutorials
    "monai MedNeXt": _VOLUME,
    "diffusers AutoencoderKLWan": (1, 3, 5, 96, 96),
    "torchvision Faster R-CNN": (2, 3, 512, 512),
    "torchvision Faster R-CNN's backbone": (2, 3, 512, 512),
    "transformers Conformer's convolutions": (16, 500, 256),
    "diffusers UNet2DModel, bfloat16": (8, 3, 64, 64),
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
