"""What an op's schema does not say about it. Names are without overload or trailing underscore."""

KEYED_SCALARS = {
    # They decide the result's shape.
    "arange": ("start", "end", "step"),
    "range": ("start", "end", "step"),
    # They choose the algorithm.
    "linalg_vector_norm": ("ord",),
    "linalg__powsum": ("ord",),
    "norm": ("p",),
    "dist": ("p",),
    "var": ("correction",),
    "var_mean": ("correction",),
    "std": ("correction",),
    "std_mean": ("correction",),
    # With beta = 0 the addend is ignored, NaNs and all.
    "addbmm": ("beta",),
    "addmm": ("beta",),
    "addmv": ("beta",),
    "addr": ("beta",),
    "baddbmm": ("beta",),
    # Some values are errors.
    "celu": ("alpha",),
    "histc": ("min", "max"),
    "multi_margin_loss": ("p",),
    "multi_margin_loss_backward": ("p",),
    "renorm": ("p", "maxnorm"),
    "softshrink": ("lambd",),
}
"""Scalar arguments whose value is in the graph's key. Every other scalar is a run-time input."""

NEVER_RECORDED = frozenset({
    # They address the storage, which a pure graph does not have.
    "resize", "resize_as", "_resize_output", "set",
    # They write to arguments that their schemas call read-only.
    "batch_norm_update_stats", "native_batch_norm",
    # Their results' shapes depend on data, though no tag says so.
    "_pack_padded_sequence", "_histogramdd_bin_edges", "_padded_dense_to_jagged_forward",
})  # fmt: skip

ONLY_READS = frozenset({
    "aten::nonzero", "aten::masked_select", "aten::bincount", "aten::_unique2", "aten::unique_dim",
    "aten::unique_consecutive", "aten::repeat_interleave.Tensor",
})  # fmt: skip
"""Overloads that run at once, and need no cut if their operands are computed."""

NO_META_KERNEL = frozenset({
    "fractional_max_pool3d_backward", "geqrf", "histogram", "multi_margin_loss_backward",
    "multilabel_margin_loss_backward",
})  # fmt: skip
"""Recorded all the same: their shapes ignore the data, so the real kernel can tell them."""

INEXACT_META_KERNEL = frozenset({"_embedding_bag", "_embedding_bag_forward_only", "max_unpool2d"})
"""Their meta kernels differ from eager in strides or sizes, so the real ones are always asked."""

UPDATES_SELF = frozenset({"addbmm", "addmm", "addmv", "addr", "baddbmm"})
"""Not pointwise, yet `out=self` is the same as the in-place form."""

UNINITIALISED = frozenset({"empty", "empty_strided"})
"""Their results hold garbage."""

NOT_RANDOM = frozenset({"_fused_sdp_choice", "_scaled_dot_product_flash_attention_for_cpu"})
"""Tagged as random, though they draw nothing without dropout, which they are never given."""

HOST_ARGUMENTS = {
    "index": ("indices",),
    "_unsafe_index": ("indices",),
    "index_put": ("indices",),
    "_index_put_impl": ("indices",),
    "_unsafe_index_put": ("indices",),
    "_ctc_loss": ("targets", "input_lengths", "target_lengths"),
    "_ctc_loss_backward": ("targets", "input_lengths", "target_lengths"),
}
"""Arguments that may be CPU tensors of any size beside tensors on another device."""

INTEGER_DIVISIONS = frozenset({"div", "floor_divide", "fmod", "remainder"})
"""They fail on a zero divisor when their result is an integer."""

CONVERTS_SCALARS = frozenset({
    "clamp", "clamp_max", "clamp_min", "constant_pad_nd", "fill", "full", "hardtanh", "index_fill",
    "linspace", "masked_fill", "scalar_tensor", "scatter", "threshold",
})  # fmt: skip
"""They convert scalars to the result's dtype, and fail on one that does not fit it."""

CAN_FAIL = frozenset({
    # An index may be out of range.
    "embedding", "embedding_dense_backward", "embedding_renorm", "gather", "index", "index_add",
    "index_copy", "index_fill", "index_put", "_index_put_impl", "index_reduce", "index_select",
    "masked_scatter", "max_unpool2d", "max_unpool3d", "multi_margin_loss",
    "multi_margin_loss_backward", "multilabel_margin_loss_forward",
    "multilabel_margin_loss_backward", "nll_loss_backward",
    "nll_loss_forward", "nll_loss2d_backward", "nll_loss2d_forward", "put", "scatter",
    "scatter_add", "scatter_reduce", "take", "_unsafe_index", "_unsafe_index_put",
    "_embedding_bag", "_embedding_bag_forward_only", "segment_reduce", "searchsorted",
    # Values may be out of range.
    "binary_cross_entropy", "histc", "histogram", "_assert_async",
    # A matrix may be singular or not finite, or its pivots wrong.
    "_linalg_check_errors", "cholesky", "cholesky_inverse", "linalg_eig", "_linalg_eigvals",
    "linalg_eigvals", "_linalg_eigh", "_linalg_svd", "linalg_pinv", "linalg_ldl_solve",
    "linalg_lu_solve", "lu_unpack",
})  # fmt: skip
"""Ops that can raise on their data. So can any op called with `check_errors=True`."""
