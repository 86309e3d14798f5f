"""Which `risk_level` records an API, by its name in any framework.

`FOCUS` and `CORE` are those of mindstudio-probe 26.2. `ALL` records the calls that write values, and no views.
"""

import re
from enum import IntEnum

from msprobe.core.text import words


class Risk(IntEnum):
    """The narrowest `risk_level` that records a call."""

    ALL = 0
    FOCUS = 1
    CORE = 2


_LOW_RISK = words("""
    __bool__ arange atleast_1d atleast_2d atleast_3d bfloat16 bool byte cat cfloat char chunk clamp clone column_stack
    concat concatenate diag diag_embed diagflat double dsplit dstack expand expand_as eye flatten float full full_like
    half hsplit hstack int linspace logspace long moveaxis movedim permute ravel repeat repeat_interleave reshape
    reshape_as row_stack split split_with_sizes squeeze stack swapaxes swapdims tensor_split tile to transpose tril
    tril_indices triu triu_indices type_as unbind unflatten unfold unsafe_chunk unsafe_split unsafe_split_with_sizes
    unsqueeze view_as vsplit vstack""")
# They never write values.
VIEWS = words("""
    adjoint atleast_1d atleast_2d atleast_3d broadcast_tensors broadcast_to chunk diagonal dsplit expand expand_as
    hsplit moveaxis movedim narrow permute real select split split_with_sizes squeeze swapaxes swapdims t tensor_split
    transpose unbind unflatten unsafe_chunk unsafe_split unsafe_split_with_sizes unsqueeze view_as vsplit""")
_CORE = words("""
    _fused_adamw_ addbmm addbmm_ addmm addmm_ addmv addmv_ addr addr_ baddbmm baddbmm_ batch_norm bilinear bmm conv1d
    conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d embedding embedding_bag gather group_norm
    instance_norm layer_norm linear local_response_norm matmul mm multi_head_attention_forward mv rms_norm
    scaled_dot_product_attention scatter""")
# Questions about a tensor, views, copies, and constructors of constant or random tensors.
_NEVER = re.compile(
    r"(is|q|new|to|as|from|sym|sparse|register|storage|get|set|resize|empty|zeros|ones|rand|view)(_(?!as$).*)?(?<!^to)"
    r"|rand(n|int|perm)(_like)?|.*_copy(?<!index_copy)(?<!narrow_copy)|.*data_ptr|c?(row|col)_indices"
    r"|apply_|asarray|broadcast_shapes|can_cast|coalesce|conj|contiguous|copy_|cpu|cuda|dense_dim|detach_?|dim|dim_order"
    r"|element_size|frombuffer|imag|indices|ipu|item|meshgrid|module_load|mtia|ndimension|nelement|npu|numel|numpy"
    r"|pin_memory|positive|promote_types|qscheme|random_|record_stream|requires_grad_|resolve_conj|result_type"
    r"|retain_grad|share_memory_|size|stride|tensor|tolist|type|uniform_|untyped_storage|values|xpu|zero_"
)


def risk_of(name: str) -> Risk | None:
    """Return the narrowest level that records an API, or None if mindstudio-probe never records it."""
    if _NEVER.fullmatch(name):
        return None
    return Risk.ALL if name in _LOW_RISK else Risk.CORE if name in _CORE else Risk.FOCUS
