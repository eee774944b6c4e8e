"""The ATen operators that a dump may have run again, each with the way that it rounds.

A dump is data, so this is a list of what is allowed: an operator that is neither named here nor
tagged pointwise by PyTorch is never called. Factorisations such as `linalg_svd` are left out
because they have more than one right answer.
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
""")

ONE_STEP = _names("mul sqrt reciprocal")

POINTWISE = _names("""
    _prelu_kernel elu_backward floor_divide hardshrink_backward hardsigmoid_backward hardswish
    hardswish_backward leaky_relu_backward log_sigmoid_backward log_sigmoid_forward mish_backward
    polar softplus_backward softshrink_backward
""")

# Pointwise operators that subtract inside, so that their error follows their first argument even
# where the result is small. So do all the backward ones.
CANCELLING = _names("""
    add addcdiv addcmul celu digamma elu fmod gelu hardsigmoid hardswish lerp lgamma logaddexp
    logaddexp2 logit mish remainder rsub selu sinc softshrink sub
""")

PRODUCTS = _names("addbmm addmm addmv baddbmm bmm dot mm mv vdot")

ON_MATRIX_UNITS = _names("""
    _addmm_activation _native_multi_head_attention _scaled_dot_product_flash_attention_for_cpu
    _scaled_dot_product_flash_attention_for_cpu_backward _transformer_encoder_layer_fwd convolution
    convolution_backward
""")
# They add into an output through indices, often one rounded term at a time.
SCATTERS = _names("embedding_dense_backward index_add index_put _index_put_impl scatter_add")

SUMS = (
    PRODUCTS
    | SCATTERS
    | _names("""
    _adaptive_avg_pool*d _adaptive_avg_pool*d_backward adaptive_max_pool*d_backward avg_pool*d
    avg_pool*d_backward col2im convolution convolution_backward cumsum
    max_pool*d_with_indices_backward mean nll_loss2d_backward nll_loss2d_forward nll_loss_backward
    nll_loss_forward reflection_pad*d_backward replication_pad*d_backward sum trace unfold_backward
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
""")

# Results that say where a value was found. Among equal values, any of the places is right.
SEARCHES = _names("argmax argmin kthvalue max median min sort topk")
POOL_SEARCHES = _names("adaptive_max_pool*d max_pool*d_with_indices")


def kind_of(base: str, pointwise: bool) -> Kind | None:
    """`base` is the name without an in-place underscore or a `_foreach_` before it."""
    listed = (
        (EXACT, Kind.EXACT),
        (ONE_STEP, Kind.ONE_STEP),
        (PRODUCTS | ON_MATRIX_UNITS, Kind.PRODUCT),
        (SUMS, Kind.SUM),
        (GENERAL, Kind.GENERAL),
    )
    kind = next((kind for names, kind in listed if base in names), None)
    return kind or (Kind.POINTWISE if pointwise or base in POINTWISE else None)
