import struct

from fuser_dist.kernel.tensor_map import TensorMap
from tests.simulator.launch import encode


@encode.register
def _(tensor_map: TensorMap, address):
    """With the rules that the driver checks."""
    assert all(number % 16 == 0 for number in (address, *tensor_map.strides))
    assert all(0 < extent <= 2**32 for extent in tensor_map.extents)
    strides = (tensor_map.itemsize, *tensor_map.strides)
    padded = [(*each, 0, 0, 0)[:5] for each in (tensor_map.extents, strides)]
    box = tensor_map.line_bytes, tensor_map.lines
    assert box[0] % 16 == 0 and box[0] // tensor_map.itemsize <= 256 and box[1] <= 256
    assert box[1] == 1 or box[0] in (32, 64, 128)
    fields = address, tensor_map.itemsize, len(strides), *padded[0], *padded[1], *box
    return struct.pack("15q", *fields)
