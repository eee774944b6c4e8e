"""How each of ONNX's operators is judged. One that is named nowhere gets the general bound."""

from adump.kernels.bounds.kinds import Kind


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


DOMAINS = ("", "ai.onnx.ml", "ai.onnx.preview", "ai.onnx.preview.training")  # onnx.reference's
# onnxruntime's operators that ONNX has since taken over, each with the opset that has all of it.
ADOPTED = {("com.microsoft", "QuantizeLinear"): 21, ("com.microsoft", "DequantizeLinear"): 21}

# They move or choose values, so they run in the recorded types and must agree to the bit.
EXACT = _names(
    """Abs BitCast Ceil CenterCropPad Clip Compress Concat ConcatFromSequence Constant
    ConstantOfShape DepthToSpace Dropout Expand EyeLike Flatten Floor Gather GatherElements GatherND
    GlobalMaxPool Hardmax Identity Max MaxPool MaxUnpool Min Neg OneHot Optional OptionalGetElement
    Pad ReduceMax ReduceMin Relu ReorderInput ReorderOutput Reshape ReverseSequence Round SequenceAt
    SequenceConstruct SequenceErase SequenceInsert Sign Slice SpaceToDepth Split SplitToSequence
    Squeeze TensorScatter ThresholdedRelu Tile TopK Transpose Trilu Unique Unsqueeze Where"""
)
SCATTERS = _names("Scatter ScatterElements ScatterND")  # exact, but for these reductions:
COMBINING = ("add", "mul", "mean")

# One rounding, perhaps by way of a reciprocal or of float32.
ONE_STEP = _names(
    """Add Cast CastLike DequantizeLinear Div GatherBlockQuantized LeakyRelu Mul PRelu Reciprocal
    Shrink Sqrt Sub"""
)
# Their results depend on their inputs' types, which are therefore not widened.
KEEP_TYPES = _names("Cast CastLike DequantizeLinear Range")

PRODUCTS = _names(
    """Attention Conv ConvTranspose Einsum FlexAttention FusedConv FusedGemm FusedMatMul Gemm
    GroupQueryAttention GRU LSTM MatMul MatMulBnb4 MatMulNBits MultiHeadAttention QAttention RNN
    TransposeMatMul"""
)
# Two rounded terms each. An integer product is exact, so only its scaling and its bias round.
TWO_TERMS = _names("DynamicQuantizeMatMul MatMulIntegerToFloat QGemm RotaryEmbedding")
SUMS = _names(
    """AveragePool Conv ConvTranspose CumSum Einsum Gemm GlobalAveragePool MatMul Mean ReduceL1
    ReduceMean ReduceSum ReduceSumSquare Sum"""
)

# No long sum, however large the tensor.
POINTWISE = _names(
    """Acos Acosh Asin Asinh Atan Atanh BiasGelu Celu Cos Cosh Elu Erf Exp Expm1 FastGelu Gelu
    HardSigmoid HardSwish Log Log1p Mish Mod Pow QuickGelu Selu Sigmoid Sin Sinh Softplus Softsign
    Swish Tan Tanh"""
)

OVER_IMAGES = _names("GroupNormalization InstanceNormalization MeanVarianceNormalization")

# Kernels pass through 1 + something, so the error near zero is a few units of 1.
THROUGH_ONE = _names(
    """BlackmanWindow Celu Cos Elu GRU HammingWindow HannWindow HardSigmoid LogSoftmax LSTM
    ReduceLogSum ReduceLogSumExp RNN Selu Sigmoid Sin SoftmaxCrossEntropyLoss Softplus"""
)
# These do too, and then multiply by their input.
TIMES_INPUT = _names("BiasGelu FastGelu Gelu HardSwish Mish QuickGelu Swish")
TRANSFORMS = _names("DFT STFT")

# ONNX's definitions of them use float32 steps or constants, even between float64 tensors.
FLOAT32_INSIDE = _names(
    """Attention BlackmanWindow FlexAttention GeGLU Gelu GroupNormalization HammingWindow HannWindow
    HardSwish LayerNormalization LinearAttention MelWeightMatrix RMSNormalization
    SimplifiedLayerNormalization"""
)

# They round a quotient to an integer. The input that holds the divisor:
QUANTIZERS = {"QuantizeLinear": 1, "QLinearMatMul": 6}

# Before opset 13 they work on the input flattened to a matrix; onnx.reference leaves that out.
FLATTENING = _names("Hardmax LogSoftmax Softmax")

# onnx.reference has them only from this opset, of which their older forms are special cases.
FIRST_OPSET = {"QuantizeLinear": 19, "DequantizeLinear": 19}


def kind_of(op_type: str) -> Kind:
    """The kind of an operator that rounds."""
    listed = (
        (ONE_STEP, Kind.ONE_STEP),
        (POINTWISE, Kind.POINTWISE),
        (PRODUCTS, Kind.PRODUCT),
        (SUMS | TWO_TERMS | SCATTERS, Kind.SUM),
    )
    return next((kind for names, kind in listed if op_type in names), Kind.GENERAL)
