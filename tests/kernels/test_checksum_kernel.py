"""The checksum that save_memory takes of an output."""

import pytest
import torch

import torch_lrn_bn  # noqa: F401  (defines the op)

MASK = 2**64 - 1


def checksum(x):
    return sum(torch.ops.torch_lrn_bn._checksum(x).tolist()) & MASK


def by_formula(data):
    whole = len(data) // 8
    words = [int.from_bytes(data[8 * i : 8 * i + 8], "little") for i in range(whole)]
    total = 0
    for index, word in enumerate([*words, int.from_bytes(data[8 * whole :], "big")]):
        word = (word + index * 0x9E3779B97F4A7C15) & MASK
        word = ((word ^ word >> 32) * 0xD6E8FEB86659FD93) & MASK
        total += word ^ word >> 29
    return total & MASK


@pytest.mark.parametrize("size", [0, 1, 7, 8, 15, 16, 25, 4099, 200_003])
@pytest.mark.parametrize("offset", [0, 3])
def test_it_is_the_formula(device, size, offset):
    x = torch.randint(256, (size + offset,), dtype=torch.uint8).to(device)[offset:]
    assert checksum(x) == by_formula(bytes(x.tolist()))
    on_meta = torch.ops.torch_lrn_bn._checksum(x.to("meta"))
    assert on_meta.shape == torch.ops.torch_lrn_bn._checksum(x).shape


def test_any_one_bit_and_any_two_signs_change_it(device):
    x = torch.zeros(37, dtype=torch.int32, device=device)
    sums = {checksum(x)}
    changes = [{place: 1 << bit} for place in (0, 17, 36) for bit in range(31)]
    changes += [{place: -(2**31), place + 2: -(2**31)} for place in range(35)]
    for change in changes:
        changed = x.clone()
        for place, value in change.items():
            changed[place] = value
        sums.add(checksum(changed))
    assert len(sums) == 1 + len(changes)
