"""The ATen operators that a dump may have run again, each with the way that it rounds.

A dump is data, so this is a list of what is allowed: a kernel that is neither named here nor tagged
pointwise by PyTorch is never called. Composite operators and adump's definitions are made of these.
"""

from adump.kernels.bounds.kinds import Kind


def _names(text: str) -> frozenset[str]:
    """The words of `text`, where a * stands for each of 1, 2 and 3."""
    return frozenset(word.replace("*", rank) for word in text.split() for rank in "123")


EXACT = _names("""
    _local_scalar_dense _to_copy abs all amax amin aminmax any argmax argmin bucketize cat ceil
    channel_shuffle clamp clamp_max clamp_min clone constant_pad_nd copy count_nonzero diag_embed
    diagonal_backward diagonal_scatter embedding equal eye fill flip floor full full_like gather
    hardtanh hardtanh_backward im2col index index_copy index_fill index_select isin kthvalue
    lift_fresh_copy masked_fill masked_scatter masked_select max max_pool*d_with_indices
    adaptive_max_pool*d maximum median min minimum nan_to_num neg new_full new_ones new_zeros
    nonzero ones ones_like pixel_shuffle pixel_unshuffle reflection_pad*d relu repeat
    repeat_interleave replication_pad*d roll scalar_tensor searchsorted select_backward
    select_scatter sign slice_backward slice_scatter sort stack take threshold threshold_backward
    topk tril tril_indices triu triu_indices trunc _unique2 unique_consecutive unique_dim where zero
    zeros zeros_like complex block_diag masked_scatter_backward rot90 alias_copy diagonal_copy
    expand_copy narrow_copy permute_copy split_with_sizes_copy squeeze_copy t_copy transpose_copy
    unbind_copy unfold_copy unsqueeze_copy view_copy
    _chunk_cat _unique _unsafe_index _unsafe_masked_index allclose cummax cummin
    fractional_max_pool*d hash_tensor lu_unpack max_unpool*d mode nanmedian nonzero_static
    unique_dim_consecutive
""")

ONE_STEP = _names("mul sqrt reciprocal")

POINTWISE = _names("""
    _prelu_kernel elu_backward floor_divide hardshrink_backward hardsigmoid_backward hardswish
    hardswish_backward leaky_relu_backward log_sigmoid_backward log_sigmoid_forward mish_backward
    native_dropout_backward polar softplus_backward softshrink_backward
""")

# Pointwise operators that subtract inside, so that their error follows their first argument even
# where the result is small. So do all the backward ones.
CANCELLING = _names("""
    add addcdiv addcmul digamma fmod gelu hardsigmoid hardswish lerp lgamma logaddexp logaddexp2
    logit mish remainder rsub sinc softshrink sub
""")
# They take log(1 + x) or exp(x) - 1, so near zero their error follows that 1.
THROUGH_ONE = _names("_log_softmax celu elu logcumsumexp logsumexp selu")

PRODUCTS = _names("addbmm addmm addmv baddbmm bmm dot mm mv vdot")

ON_MATRIX_UNITS = _names("""
    _addmm_activation _native_multi_head_attention _scaled_dot_product_flash_attention_for_cpu
    _scaled_dot_product_flash_attention_for_cpu_backward _transformer_encoder_layer_fwd convolution
    convolution_backward _trilinear
""")
# They add into an output through indices, often one rounded term at a time.
SCATTERS = _names("""
    _index_put_impl _unsafe_index_put _unsafe_masked_index_put_accumulate embedding_dense_backward
    index_add index_put put scatter_add
""")

SUMS = (
    PRODUCTS
    | SCATTERS
    | _names("""
    _adaptive_avg_pool*d _adaptive_avg_pool*d_backward adaptive_max_pool*d_backward avg_pool*d
    avg_pool*d_backward col2im convolution convolution_backward cumsum
    max_pool*d_with_indices_backward mean nll_loss2d_backward nll_loss2d_forward nll_loss_backward
    nll_loss_forward reflection_pad*d_backward replication_pad*d_backward sum trace unfold_backward
    bincount fractional_max_pool*d_backward histc
""")
)

GENERAL = _names("""
    _addmm_activation _batch_norm_no_update _batch_norm_with_update _cdist_forward _euclidean_dist
    _fft_c2c _fft_c2r _fft_r2c _log_softmax _log_softmax_backward_data _native_batch_norm_legit
    _native_batch_norm_legit_no_training _native_multi_head_attention _pdist_forward
    _prelu_kernel_backward _safe_softmax _scaled_dot_product_flash_attention_for_cpu
    _scaled_dot_product_flash_attention_for_cpu_backward _softmax _softmax_backward_data
    _transformer_encoder_layer_fwd _upsample_nearest_exact*d_backward _weight_norm_interface addr
    arange binary_cross_entropy binary_cross_entropy_backward binary_cross_entropy_with_logits
    cumprod glu glu_backward grid_sampler_*d huber_loss huber_loss_backward linalg_cross
    linalg_vector_norm linspace logcumsumexp logspace logsumexp mse_loss mse_loss_backward nansum
    native_batch_norm native_batch_norm_backward native_group_norm native_group_norm_backward
    native_layer_norm native_layer_norm_backward norm prod scatter scatter_reduce smooth_l1_loss
    smooth_l1_loss_backward std std_mean upsample_bicubic2d_backward upsample_bilinear2d_backward
    upsample_linear1d_backward upsample_nearest*d_backward upsample_trilinear3d_backward var
    var_mean dist renorm soft_margin_loss soft_margin_loss_backward _fused_adam _fused_adamw
    _fused_sgd
    _cdist_backward _ctc_loss _ctc_loss_backward _histogramdd_bin_edges _histogramdd_from_bin_cts
    _histogramdd_from_bin_tensors _pdist_backward _weight_norm_interface_backward
    affine_grid_generator embedding_renorm grid_sampler_*d_backward histogram index_reduce
    linalg_householder_product linalg_matrix_exp multi_margin_loss multi_margin_loss_backward
    multilabel_margin_loss_backward multilabel_margin_loss_forward ormqr segment_reduce
""")

# These are judged by their defining properties, in `linalg/`.
FACTORISATIONS = _names("""
    _linalg_det _linalg_eigh _linalg_eigvals _linalg_slogdet _linalg_solve_ex _linalg_svd cholesky
    cholesky_inverse cholesky_solve geqrf linalg_cholesky_ex linalg_eig linalg_inv_ex
    linalg_ldl_factor_ex linalg_ldl_solve linalg_lstsq linalg_lu linalg_lu_factor_ex linalg_lu_solve
    linalg_pinv linalg_qr linalg_solve_triangular triangular_solve
""")

# How the names of composite operators begin whose own code follows pointers, or changes the state
# of the process, and so does more than call other operators.
UNSAFE_COMPOSITES = tuple(
    _names("""
    _add_batch_dim _backward _choose_qparams _cufft _pad_packed _propagate _remove_batch _rowwise
    _saturate _sobol _sparse _test _thnn _unpack_dual _validate _wrapped choose_qparams fbgemm
    get_gradients nested quantized requires_grad retain set_data sparse
""")
)
# In the context of a user's kernel that is judged as an ATen operator.
USERS_KERNEL = "users_kernel"
RETURN_THEIR_DRAW = frozenset({"aten.native_dropout.default"})  # random, but judged given the draw
# Known without importing PyTorch; see `definitions/`.
DEFINED_FOR_NPU = _names("""
    fast_gelu npu_add_rms_norm npu_fast_gelu npu_fast_gelu_backward npu_fusion_attention
    npu_fusion_attention_grad npu_gelu npu_gelu_backward npu_rms_norm npu_rms_norm_backward
    npu_rotary_mul npu_rotary_mul_backward npu_swiglu npu_swiglu_backward
""")

# Results that say where a value was found. Among equal values, any of the places is right.
SEARCHES = _names("argmax argmin argsort kthvalue max median min mode nanmedian sort topk")
POOL_SEARCHES = _names("adaptive_max_pool*d fractional_max_pool*d max_pool*d_with_indices")
SCAN_SEARCHES = _names("cummax cummin")


def kind_of(base: str, pointwise: bool) -> Kind | None:
    """`base` is the name without an in-place underscore or a `_foreach_` before it."""
    listed = (
        (EXACT, Kind.EXACT),
        (ONE_STEP, Kind.ONE_STEP),
        (PRODUCTS | ON_MATRIX_UNITS, Kind.PRODUCT),
        (SUMS, Kind.SUM),
        (GENERAL | FACTORISATIONS, Kind.GENERAL),
    )
    kind = next((kind for names, kind in listed if base in names), None)
    return kind or (Kind.POINTWISE if pointwise or base in POINTWISE else None)
