"""`python -m torch_lrn_bn compare`."""

import argparse
import ast
import contextlib
import pkgutil
import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._memory.budget import parse_budget
from . import DEFAULT_SECONDS, Comparison, compare
from .steps import is_out_of_memory, one_line

SUMMARY = "measure what each route gains on your model"
_CONSTANTS = ("true", "false", "none")


class BadArgument(Exception):
    """Its message is one line for the user."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help="MODULE:NAME of a model, or of a class or a function that makes one")
    add(
        "arguments",
        nargs="*",
        metavar="[NAME=]VALUE",
        help="what to make it with: a word, or a Python literal such as 3, True or 1,2,2",
    )
    add(
        "--input",
        required=True,
        action="append",
        metavar="SHAPE",
        help="such as 16,3,224,224; once for each input",
    )
    add("--device", default="cpu", help="default: cpu")
    add("--dtype", default="float32", choices=["float32", "float64", "float16", "bfloat16"])
    add("--autocast", choices=["float16", "bfloat16"], help="run forward under autocast")
    add("--channels-last", action="store_true", help="for the model and the inputs")
    add("--eval", action="store_true", help="time inference instead of a training step")
    add("--blocks", nargs="+", metavar="CLASS", help="to checkpoint; default: the repeated ones")
    add("--memory-budget", default="least", help="such as 6GiB or 0.4; default: %(default)s")
    add("--seconds", type=float, default=DEFAULT_SECONDS, help="time budget; default: %(default)s")


@contextlib.contextmanager
def _blamed_on(cause: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise BadArgument(f"{cause}: {one_line(error)}") from error


def _value(text: str) -> Any:
    text = text.strip()
    try:
        return ast.literal_eval(text.capitalize() if text.lower() in _CONSTANTS else text)
    except (ValueError, SyntaxError):
        return text


def _blocks(names: Sequence[str], model: nn.Module) -> list[type]:
    classes = {type(module).__name__.lower(): type(module) for module in model.modules()}
    wanted = " ".join(names).replace(",", " ").split()
    if missing := [name for name in wanted if name.lower() not in classes]:
        known = ", ".join(sorted(cls.__name__ for cls in classes.values()))
        raise BadArgument(f"--blocks names {missing[0]}, but the model's classes are {known}")
    return [classes[name.lower()] for name in wanted]


def _shape(text: str) -> list[int]:
    sizes = text.replace("x", ",").split(",")
    if not all(size.strip().isdecimal() and int(size) > 0 for size in sizes):
        raise BadArgument(f"--input takes positive sizes such as 16,3,224,224, but got {text!r}")
    return [int(size) for size in sizes]


def _device(name: str) -> torch.device:
    with _blamed_on(f"cannot use the device {name!r}"):
        device = torch.device(name)
        if device.type not in ("cpu", "cuda"):
            raise ValueError("there are kernels for cpu and cuda only")
        torch.zeros(1, device=device)
    return device


def _model(path: str, arguments: Sequence[str]) -> nn.Module:
    matches = [(re.fullmatch(r"\s*(\w+)\s*=(.*)", text), text) for text in arguments]
    args = [_value(text) for match, text in matches if not match]
    kwargs = {match[1]: _value(match[2]) for match, _ in matches if match}
    given = ", ".join([*map(repr, args), *(f"{name}={value!r}" for name, value in kwargs.items())])
    with _blamed_on(f"cannot find {path!r} (write it like torchvision.models:resnet50)"):
        found = pkgutil.resolve_name(path)
    with _blamed_on(f"cannot make a model by calling {path} with {given or 'no arguments'}"):
        if isinstance(found, nn.Module) and arguments:
            raise TypeError("it is a model already")
        model = found if isinstance(found, nn.Module) else found(*args, **kwargs)
    if not isinstance(model, nn.Module):
        raise BadArgument(f"{path} gives a {type(model).__name__}, and no torch.nn.Module")
    return model


def _channels_last(tensor: Tensor) -> Tensor:
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1) if tensor.dim() > 3 else tensor


def run(arguments: argparse.Namespace) -> Comparison:
    shapes, device = [_shape(text) for text in arguments.input], _device(arguments.device)
    if not arguments.seconds > 0:
        raise BadArgument(f"--seconds must be positive, but got {arguments.seconds}")
    with _blamed_on("bad --memory-budget"):
        parse_budget(budget := _value(arguments.memory_budget))
    dtype = getattr(torch, arguments.dtype)
    torch.manual_seed(0)
    model = _model(arguments.model, arguments.arguments).to(device, dtype).train(not arguments.eval)
    blocks = _blocks(arguments.blocks, model) if arguments.blocks else None
    with _blamed_on(f"the model does not take --input {' '.join(arguments.input)}"):
        inputs = [torch.randn(shape, device=device, dtype=dtype) for shape in shapes]
        if arguments.channels_last:
            inputs = [_channels_last(x) for x in inputs]
            for parameter in model.parameters():
                parameter.data = _channels_last(parameter.data)
        narrow = getattr(torch, arguments.autocast) if arguments.autocast else None
        with torch.no_grad(), torch.autocast(device.type, narrow, enabled=narrow is not None):
            try:
                model(*inputs)
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
    return compare(
        model,
        tuple(inputs),
        seconds=arguments.seconds,
        autocast=narrow,
        blocks=blocks,
        memory_budget=budget,
    )
