"""PyTorch's operators that view, rearrange, look up, make or send tensors."""

from msprobe.operators.entries.definition import Definition, define, define_each
from msprobe.operators.entry import Family

_VIEWS = [
    define("reshape", Family.MOVE, also="view unsafe_view", is_view=True),
    define("transpose", Family.MOVE, "input dim0 dim1", also="swapaxes swapdims", is_view=True),
    define("permute", Family.MOVE, equals="transpose", is_view=True),  # MindSpore's `transpose` permutes
    define("expand", Family.MOVE, also="broadcast_to", is_view=True),
    define("split", Family.MOVE, also="split_with_sizes", is_view=True),
    define("movedim", Family.MOVE, also="moveaxis", is_view=True),
    define("numpy", Family.MOVE, is_view=True),
    *define_each("view_as reshape_as expand_as", Family.MOVE, "input other", ignores="other", is_view=True),
    *define_each(
        "flatten unflatten ravel squeeze unsqueeze t mt adjoint detach alias chunk unbind narrow select slice "
        "diagonal as_strided tensor_split hsplit vsplit dsplit unsafe_chunk unsafe_split unsafe_split_with_sizes "
        "atleast_1d atleast_2d atleast_3d view_as_real view_as_complex real imag broadcast_tensors meshgrid",
        Family.MOVE,
        is_view=True,
    ),
    define("Tensor.unfold", Family.MOVE, "input dimension size step", equals="unfold", is_view=True),
]

_REARRANGING = [
    define("cat", Family.MOVE, "tensors dim", "indexing", also="concat concatenate"),
    define("stack", Family.MOVE, "tensors dim", "indexing"),
    *define_each("hstack vstack dstack column_stack row_stack block_diag", Family.MOVE, "tensors"),
    define("getitem", Family.MOVE, "input indices", "indexing"),
    define("setitem", Family.MOVE, "input indices value", writes="input"),
    # These take one sequence, or its numbers one by one.
    *define_each("repeat tile", Family.MOVE, "input dims second third fourth fifth sixth", "indexing:tile"),
    define("flip", Family.MOVE, "input dims second third", "indexing"),
    define("repeat_interleave", Family.MOVE, "input repeats dim", "indexing"),
    define("roll", Family.MOVE, "input shifts dims", "indexing"),
    *define_each("tril triu", Family.MOVE, "input diagonal", "indexing"),
    define("pad", Family.MOVE, "input pad mode value", "indexing", orders={"constant_pad_nd": "input pad value"}),
    *define_each(
        "pixel_shuffle pixel_unshuffle channel_shuffle fliplr flipud rot90 diag diag_embed diagflat narrow_copy "
        "masked_select masked_scatter index_fill index_copy fill_diagonal slice_scatter select_scatter one_hot "
        "complex conj item tolist pad_sequence pack_padded_sequence pad_packed_sequence",
        Family.MOVE,
    ),
]

_LOOKUPS = [
    define(
        "embedding",
        Family.LOOKUP,
        "input weight padding_idx max_norm norm_type scale_grad_by_freq sparse",
        "indexing",
        orders={"Torch.embedding Aten.embedding": "weight input padding_idx scale_grad_by_freq sparse"},
        weights="weight",
    ),
    define(
        "embedding_bag",
        Family.LOOKUP,
        "input weight offsets",
        orders={"Torch.embedding_bag": "weight input offsets"},
        weights="weight",
    ),
    *define_each("gather index_select", Family.LOOKUP, "input dim index", "indexing"),
    define("take_along_dim", Family.LOOKUP, "input indices dim", "indexing"),
    *define_each("index take", Family.LOOKUP, "input indices"),
    *define_each("scatter scatter_add scatter_reduce", Family.LOOKUP, "input dim index src"),
    define("index_add", Family.LOOKUP, "input dim index source", "indexing"),
    define("index_put", Family.LOOKUP, "input indices values accumulate"),
]

_CONSTRUCTORS = [
    *define_each(
        "zeros ones full eye arange linspace logspace tensor as_tensor scalar_tensor tril_indices triu_indices",
        Family.MOVE,
        "",
    ),
    *define_each("new_zeros new_ones new_full new_tensor", Family.MOVE, ignores="input"),
    *define_each("empty empty_strided empty_with_format", Family.UNINITIALIZED, ""),
    *define_each("empty_like new_empty new_empty_strided", Family.UNINITIALIZED, ignores="input"),
    *define_each(
        "rand randn randint randperm bernoulli multinomial poisson gumbel_softmax fused_dropout", Family.RANDOM, ""
    ),
    define("Torch.normal", Family.RANDOM, "mean std", equals="normal"),
    *define_each(
        "rand_like randn_like randint_like normal uniform random exponential log_normal cauchy geometric",
        Family.RANDOM,
        ignores="input",
    ),
    define("rrelu", Family.RANDOM, "input lower upper training inplace"),
]

ENTRIES = [*_VIEWS, *_REARRANGING, *_LOOKUPS, *_CONSTRUCTORS]


def _receiving(names: str, arguments: str) -> list[Definition]:
    """Describe collectives whose first argument is a buffer that they only fill."""
    return define_each(names, Family.COLLECTIVE, arguments, ignores=arguments.split()[0])


# Apart from the rest, since `gather` and `scatter` mean something else here.
COLLECTIVES = [
    *define_each("all_reduce broadcast reduce send isend", Family.COLLECTIVE, "tensor"),
    define("gather", Family.COLLECTIVE, "tensor gather_list", ignores="gather_list"),
    define("batch_isend_irecv", Family.COLLECTIVE, "p2p_op_list"),
    *_receiving("recv irecv", "tensor"),
    *_receiving("scatter", "tensor scatter_list"),
    *_receiving("all_gather", "tensor_list tensor"),
    *_receiving("all_gather_into_tensor all_gather_base all_gather_single", "output_tensor input_tensor"),
    *_receiving("reduce_scatter", "output input_list"),
    *_receiving("reduce_scatter_tensor reduce_scatter_base reduce_scatter_single all_to_all_single", "output input"),
    *_receiving("all_to_all", "output_tensor_list input_tensor_list"),
]
POINT_TO_POINT = frozenset({"send", "isend", "recv", "irecv", "batch_isend_irecv"})
