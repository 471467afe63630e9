"""The journal's digests are a stored format, and must notice what they are there to notice."""

import numpy as np
import torch

from samerun.torch._tensors.digests import of_tensors, of_value


def test_the_recipes_are_frozen():
    batch = {"x": np.arange(6, dtype=np.float32).reshape(2, 3), "y": ["a", None, 1.5]}
    matrix = torch.arange(6.0).reshape(2, 3)
    assert of_value(batch) == "963363b3cff457e9"
    assert of_tensors([matrix, None, matrix[0].bfloat16(), matrix.double()]) == "fba5566384213585"


def test_a_batchs_digest_ignores_its_framework_and_layout_but_not_its_shape_or_type():
    array = np.arange(6, dtype=np.int32).reshape(2, 3)
    assert of_value(array) == of_value(torch.from_numpy(array)) == of_value(array.copy(order="F"))
    others = [array, array.reshape(3, 2), array.view(np.float32), array[::-1], ["ab"], ["a", "b"]]
    assert len(set(map(of_value, others))) == len(others)


def test_a_gradients_digest_notices_every_single_bit():
    gradient = torch.randn(3, 2, 2, generator=torch.Generator().manual_seed(0))
    digests = {of_tensors([gradient]), of_tensors([gradient, None]), of_tensors([None, gradient])}
    for element in range(12):
        for bit in range(32):
            changed = gradient.clone()
            changed.view(-1).numpy().view(np.uint32)[element] ^= np.uint32(1 << bit)
            digests.add(of_tensors([changed]))
    assert len(digests) == 3 + 12 * 32
    assert of_tensors([gradient.transpose(0, 2).contiguous().transpose(0, 2)]) in digests
