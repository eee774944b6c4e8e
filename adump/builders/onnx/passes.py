"""Finding the pass of onnxruntime's optimiser that spoils a model, by switching passes off."""

from collections.abc import Callable, Iterator, Sequence

# onnxruntime has no call that lists them. It ignores a name that it does not know.
PASSES = tuple(
    """
    GemmTransposeFusion GemmSumFusion EliminateIdentity EliminateSlice UnsqueezeElimination
    EliminateDropout ExpandElimination CastElimination CastChainElimination PreShapeNodeElimination
    NoopElimination DivMulFusion FuseReluClip NotWhereFusion ConvAddFusion ConvMulFusion
    ConvBNFusion Pad_Fusion MatMul_BatchNormalization_Fusion LabelEncoderFusion ClipQuantRewrite
    ReluQuantRewrite DoubleQDQPairsRemover ConstantSharing CommonSubexpressionElimination
    ConstantFolding MatMulAddFusion ReshapeFusion SliceConcatToSpaceToDepthFusion GeluFusionL1
    LayerNormFusionL1 QDQPropagationTransformer WeightBiasQuantization WhereDummyDq
    TransposeOptimizer TransposeOptimizer_CPUExecutionProvider QDQS8ToU8Transformer
    QDQSelectorActionTransformer GemmActivationFusion MatMulIntegerToFloatFusion
    DynamicQuantizeMatMulFusion ConvActivationFusion GeluFusionL2 LayerNormFusionL2
    SimplifiedLayerNormFusion AttentionFusion EmbedLayerNormFusion GatherSliceToSplitFusion
    GatherToSliceFusion MatmulTransposeFusion BiasGeluFusion GroupQueryAttentionFusion
    SkipLayerNormFusion BiasSkipLayerNormFusion FastGeluFusion QuickGeluFusion SwiGluFusion
    BiasSoftmaxFusion BiasDropoutFusion MatMulScaleFusion MatMulActivationFusion MatMulNBitsFusion
    GroupQueryAttentionPreNormFusion QDQFinalCleanupTransformer NchwcTransformer NhwcTransformer
    ConvAddActivationFusion
    """.split()  # noqa: SIM905
)


def culprits(
    is_right_without: Callable[[Sequence[str]], bool], passes: Sequence[str] = PASSES
) -> Iterator[str]:
    """Each pass without which the model is right. It takes two runs for each halving."""
    if not is_right_without(passes):
        return
    if len(passes) == 1:
        yield passes[0]
        return
    half = len(passes) // 2
    yield from culprits(is_right_without, passes[:half])
    yield from culprits(is_right_without, passes[half:])
