"""What torch's calls return, by their names."""

from torch import fx


def name_of_call(node: fx.Node) -> str:
    return str(getattr(node.target, "__name__", node.target))


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# By the name of a function of torch, torch.nn.functional or operator, or of a tensor's method.
FRESH = names(
    """
    conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d linear matmul mm bmm
    avg_pool1d avg_pool2d avg_pool3d max_pool1d max_pool2d max_pool3d
    adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d
    adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d group_norm layer_norm
    relu relu6 hardtanh leaky_relu prelu elu selu celu gelu silu mish hardswish hardsigmoid
    sigmoid tanh softplus softmax log_softmax
    add sub mul div truediv floordiv neg pow sqrt rsqrt square abs exp log sin cos floor sign
    clamp maximum minimum lerp where masked_fill lt le gt ge eq ne
    sum mean amax amin var std cat stack clone repeat roll flip
    zeros ones full empty rand randn zeros_like ones_like full_like empty_like rand_like randn_like
    new_zeros new_ones new_full new_empty size dim numel item
    """
)
DROPOUTS = names("dropout dropout1d dropout2d dropout3d")
VIEWS = DROPOUTS | names(
    """
    getitem view view_as reshape reshape_as flatten unflatten squeeze unsqueeze expand expand_as
    permute transpose movedim narrow chunk split unbind contiguous detach
    to type_as float double half bfloat16 pad interpolate local_response_norm
    pixel_shuffle pixel_unshuffle
    """
)
# Through what these give, a tensor can be written to where autograd does not see it.
REVEALING = names("data data_ptr numpy storage untyped_storage set_ __dlpack__ __array__")
