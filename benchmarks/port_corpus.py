"""Port bugs in pretrained models, for `python -m benchmarks.port_bugs`.

The bugs and their blame are model-written, by a model that had read adump's manual but not its
source. Each blame was fixed before any diff ran.

An original runs in float32 with eager attention, and a port with fused attention. The models are
cut to two layers and the start of their vocabularies, to be quick.
"""

import copy
from functools import cache, partial
from unittest import mock

import torch
import transformers
from torch import nn
from torch.nn import functional as F
from transformers.models.llama import modeling_llama

from benchmarks.port_bugs import PortBug

LLAMA = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "distilbert/distilgpt2"
BERT = "sentence-transformers/all-MiniLM-L6-v2"
T5 = "google/flan-t5-small"
LOADERS = {
    LLAMA: (transformers.AutoModelForCausalLM, {"num_hidden_layers": 2}),
    GPT2: (transformers.AutoModelForCausalLM, {"n_layer": 2}),
    BERT: (transformers.AutoModel, {"num_hidden_layers": 2}),
    T5: (transformers.AutoModelForSeq2SeqLM, {"num_layers": 2, "num_decoder_layers": 2}),
}
VOCABULARY = 4096
TEXTS = ["the old man went to the city to see his family", "she said it was good"]
BUGS = []


@cache
def pretrained(name, attention):
    loader, depth = LOADERS[name]
    model = loader.from_pretrained(
        name, dtype=torch.float32, attn_implementation=attention, **depth
    )
    for parameter in model.parameters():
        if len(parameter) == model.config.vocab_size:
            parameter.data = parameter.data[:VOCABULARY].clone()
    model.config.vocab_size = VOCABULARY
    return model.eval()


@cache
def batch(name):
    """Two sentences, the second padded on the right."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    rows = [torch.tensor(row) % VOCABULARY for row in tokenizer(TEXTS).input_ids]
    pad = partial(nn.utils.rnn.pad_sequence, batch_first=True)
    return pad(rows), pad([torch.ones_like(row) for row in rows])


# The work that is captured.


def infer(model, name):
    ids, mask = batch(name)
    extra = {"decoder_input_ids": ids[:, :6]} if name == T5 else {}
    with torch.no_grad():
        model(input_ids=ids, attention_mask=mask, **extra)


def generate(model, name):
    ids, mask = batch(name)
    model.generate(
        ids[:1, :6],
        attention_mask=mask[:1, :6],
        max_new_tokens=3,
        do_sample=False,
        eos_token_id=None,
        pad_token_id=0,
    )


def train(model, name, optimizer=torch.optim.AdamW, zero_grad=True, **settings):
    """Two steps, without dropout. Only the last block learns."""
    ids, _ = batch(name)
    model.requires_grad_(False)
    parameters = model.model.layers[-1].requires_grad_().parameters()
    optimizer = optimizer(parameters, **{"lr": 1e-2, **settings})
    for step in range(2):
        tokens = ids[step : step + 1, :5]
        model(input_ids=tokens, labels=tokens, use_cache=False).loss.backward()
        optimizer.step()
        if zero_grad:
            optimizer.zero_grad()


train_sgd = partial(train, optimizer=torch.optim.SGD, momentum=0.9)


def bug(name, blame, work=infer):
    """Lists a function that spoils a model. It may return other settings for the work."""

    def register(spoil):
        def original():
            batch(name)
            return partial(work, copy.deepcopy(pretrained(name, "eager")), name)

        def port(dtype, buggy):
            model = copy.deepcopy(pretrained(name, "sdpa"))
            with torch.no_grad():
                settings = spoil(model) if buggy else None
            for parameter in model.parameters():  # buffers stay wide, as from_pretrained has it
                parameter.data = parameter.data.to(dtype)
            return partial(work, model, name, **(settings or {}))

        BUGS.append(PortBug(spoil.__name__, blame, original, port))
        return spoil

    return register


def patch_during(module, target, attribute, replacement):
    """Replaces a global function while this module runs."""
    module.forward = mock.patch.object(target, attribute, replacement)(module.forward)


def change_argument(module, key, change):
    def hook(_, args, kwargs):
        return args, {**kwargs, key: change(kwargs[key])}

    module.register_forward_pre_hook(hook, with_kwargs=True)


def swap(first, second):
    first.data, second.data = second.data, first.data


# RoPE and positions.


@bug(LLAMA, r"layers\.\d\.self_attn")
def rope_interleaved(model):
    def rotate_pairs(x):
        return torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)

    patch_during(model, modeling_llama, "rotate_half", rotate_pairs)


@bug(LLAMA, r"layers\.1\.self_attn")
def rope_turns_backwards(model):
    attention = model.model.layers[1].self_attn
    change_argument(attention, "position_embeddings", lambda pair: (pair[0], -pair[1]))


@bug(LLAMA, "rotary_emb")
def rope_default_theta(model):
    model.model.rotary_emb.inv_freq.copy_(10000 ** -(torch.arange(0, 64, 2) / 64))


@bug(LLAMA, "rotary_emb")
def rope_table_interleaved(model):
    rotary = model.model.rotary_emb

    def forward(x, position_ids):
        angles = (position_ids[..., None].float() * rotary.inv_freq).repeat_interleave(2, -1)
        return angles.cos().to(x.dtype), angles.sin().to(x.dtype)

    rotary.forward = forward


@bug(LLAMA, "rotary_emb", generate)
def positions_restart_when_decoding(model):
    rotary = model.model.rotary_emb
    forward = rotary.forward
    rotary.forward = lambda x, position_ids: forward(x, torch.arange(x.shape[1])[None])


@bug(GPT2, "wpe")
def positions_count_from_one(model):
    table = model.transformer.wpe
    table.forward = lambda positions: F.embedding(positions + 1, table.weight)


@bug(T5, r"encoder\.block\.0\.layer\.0\.SelfAttention")
def relative_positions_negated(model):
    attention = model.encoder.block[0].layer[0].SelfAttention
    bucket = attention._relative_position_bucket
    attention._relative_position_bucket = lambda offsets, **options: bucket(-offsets, **options)


# Masks and heads.


@bug(BERT, r"layer\.1\.attention\.self")
def padding_mask_dropped(model):
    change_argument(model.encoder.layer[1].attention.self, "attention_mask", lambda _: None)


@bug(GPT2, r"h\.0\.attn")
def causal_mask_sees_next_token(model):
    def widen(mask):
        return mask | torch.ones_like(mask).tril(1).triu(1)

    change_argument(model.transformer.h[0].attn, "attention_mask", widen)


@bug(LLAMA, r"layers\.1\.self_attn")
def sliding_window_left_on(model):
    change_argument(model.model.layers[1].self_attn, "attention_mask", lambda mask: mask.triu(-7))


@bug(BERT, r"layer\.0\.attention\.self")
def boolean_mask_added(model):
    attention = model.encoder.layer[0].attention.self
    change_argument(attention, "attention_mask", lambda mask: mask.to(model.dtype))


@bug(LLAMA, r"layers\.0\.self_attn")
def grouped_heads_tiled(model):
    attend = F.scaled_dot_product_attention

    def tiled(query, key, value, enable_gqa=False, **options):
        stride = key.shape[1] // 3
        key, value = (x[:, ::stride].repeat(1, 3, 1, 1) for x in (key, value))
        return attend(query, key, value, **options)

    patch_during(model.model.layers[0].self_attn, F, "scaled_dot_product_attention", tiled)


# Scales, norms and activations.


@bug(LLAMA, r"layers\.1\.self_attn")
def scale_by_hidden_size(model):
    model.model.layers[1].self_attn.scaling = model.config.hidden_size**-0.5


@bug(T5, r"decoder\.block\.1\.layer\.1\.EncDecAttention")
def t5_attention_scaled(model):
    model.decoder.block[1].layer[1].EncDecAttention.scaling = model.config.d_kv**-0.5


@bug(LLAMA, r"layers\.1\.post_attention_layernorm")
def rms_norm_eps(model):
    model.model.layers[1].post_attention_layernorm.variance_epsilon = 1e-6


@bug(BERT, "LayerNorm")
def layer_norm_default_eps(model):
    for module in model.modules():
        if isinstance(module, nn.LayerNorm):
            module.eps = 1e-5


@bug(GPT2, r"h\.1\.ln_2")
def unbiased_variance(model):
    norm = model.transformer.h[1].ln_2

    def forward(x):
        centred = x - x.mean(-1, keepdim=True)
        return centred * (x.var(-1, keepdim=True) + norm.eps).rsqrt() * norm.weight + norm.bias

    norm.forward = forward


@bug(T5, r"encoder\.final_layer_norm")
def rms_norm_subtracts_mean(model):
    norm = model.encoder.final_layer_norm
    norm.forward = lambda x: F.layer_norm(x, x.shape[-1:], norm.weight, eps=norm.variance_epsilon)


@bug(GPT2, r"mlp\.act")
def gelu_exact_for_tanh(model):
    for block in model.transformer.h:
        block.mlp.act = nn.GELU()


@bug(BERT, r"layer\.0\.intermediate\.intermediate_act_fn")
def quick_gelu(model):
    activation = model.encoder.layer[0].intermediate.intermediate_act_fn
    activation.forward = lambda x: x * torch.sigmoid(1.702 * x)


# Wiring.


@bug(LLAMA, r"layers\.0\.mlp")
def activation_after_gating(model):
    mlp = model.model.layers[0].mlp
    mlp.forward = lambda x: mlp.down_proj(mlp.act_fn(mlp.gate_proj(x) * mlp.up_proj(x)))


@bug(BERT, r"layer\.1\.attention\.output")
def residual_after_norm(model):
    output = model.encoder.layer[1].attention.output
    output.forward = lambda x, residual: output.LayerNorm(output.dense(x)) + residual


@bug(GPT2, r"h\.1\.mlp\.dropout")
def dropout_left_on(model):
    model.transformer.h[1].mlp.dropout.train()


# Weights.


@bug(LLAMA, r"layers\.1\.self_attn\.o_proj")
def weight_transposed(model):
    weight = model.model.layers[1].self_attn.o_proj.weight
    weight.data = weight.T.contiguous()


@bug(LLAMA, r"layers\.0\.mlp\.(gate|up)_proj")
def gate_and_up_swapped(model):
    mlp = model.model.layers[0].mlp
    swap(mlp.gate_proj.weight, mlp.up_proj.weight)


@bug(LLAMA, r"layers\.0\.self_attn\.[qk]_proj")
def rope_permutation_not_undone(model):
    attention = model.model.layers[0].self_attn
    for weight in (attention.q_proj.weight, attention.k_proj.weight):
        weight.data = weight.unflatten(0, (-1, 2, 32)).transpose(1, 2).flatten(0, 2)


@bug(BERT, r"layer\.0\.output\.dense")
def bias_not_loaded(model):
    model.encoder.layer[0].output.dense.bias.zero_()


@bug(GPT2, r"h\.0\.ln_2")
def norm_not_loaded(model):
    model.transformer.h[0].ln_2.reset_parameters()


@bug(GPT2, r"h\.1\.attn\.c_attn")
def qkv_packed_by_head(model):
    projection = model.transformer.h[1].attn.c_attn
    for x in projection.parameters():
        x.data = x.unflatten(-1, (3, 12, 64)).transpose(-3, -2).flatten(-3)


@bug(T5, "lm_head")
def head_wrongly_tied(model):
    model.lm_head.weight = model.shared.weight


# KV caches.


def spoil_cache(attention, update):
    class Cache:
        def __init__(self, real):
            self.update = partial(update, real)

    change_argument(attention, "cache", Cache)


@bug(LLAMA, r"layers\.1\.self_attn", generate)
def cache_not_written_when_decoding(model):
    def update(real, keys, values, index, **options):
        if keys.shape[2] > 1:
            return real.update(keys, values, index, **options)
        past = real.layers[index]
        return torch.cat((past.keys, keys), 2), torch.cat((past.values, values), 2)

    spoil_cache(model.model.layers[1].self_attn, update)


@bug(GPT2, r"h\.1\.attn", generate)
def cache_of_wrong_layer(model):
    def update(real, keys, values, index, **options):
        own = real.update(keys, values, index, **options)
        return own if keys.shape[2] > 1 else (real.layers[0].keys, real.layers[0].values)

    spoil_cache(model.transformer.h[1].attn, update)


# Training. Where no module is at fault, the blame is the optimizer or a parameter that learns.

LEARNER = r"AdamW|SGD|layers\.1\..*weight(\.\w+)?"


@bug(LLAMA, r"layers\.1\.mlp\.act_fn", train_sgd)
def silu_backward_lacks_a_term(model):
    class SiLU(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return F.silu(x)

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.saved_tensors[0].sigmoid()

    model.model.layers[1].mlp.act_fn.forward = SiLU.apply


@bug(LLAMA, r"model\.norm", train_sgd)
def variance_detached(model):
    norm = model.model.norm

    def forward(x):
        variance = x.detach().float().pow(2).mean(-1, keepdim=True)
        return norm.weight * (x.float() * (variance + norm.variance_epsilon).rsqrt()).to(x.dtype)

    norm.forward = forward


@bug(LLAMA, "LlamaForCausalLM", train_sgd)
def labels_not_shifted(model):
    def loss(logits, labels, **_):
        return F.cross_entropy(logits.float().flatten(0, 1), labels.flatten())

    model.loss_function = loss


@bug(LLAMA, LEARNER, train_sgd)
def missing_zero_grad(_):
    return {"zero_grad": False}


@bug(LLAMA, LEARNER, train_sgd)
def momentum_dampened(_):
    return {"dampening": 0.9}


@bug(LLAMA, LEARNER, train)
def adam_beta2(_):
    return {"betas": (0.9, 0.95)}


@bug(LLAMA, LEARNER, train)
def weight_decay_left_out(_):
    return {"weight_decay": 0.0}
