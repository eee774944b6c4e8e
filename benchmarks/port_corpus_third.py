"""More port bugs, for `python -m benchmarks.port_bugs benchmarks.port_corpus_third`.

The bugs and their blame are model-written, without sight of adump's source: the model had read the
manual's page on ports, the scoring and the first two corpora. Each blame was fixed before any diff
ran.

The models are those of the first corpus, and every port has fused attention. About half of the
ports also rewrite a module or the training loop, and the mended port keeps the rewrite.
"""

import copy
import math
from functools import partial

import torch
from torch import nn
from torch.nn import functional as F
from transformers.models.llama import modeling_llama

from benchmarks.port_bugs import PortBug
from benchmarks.port_corpus import (
    BERT,
    GPT2,
    LLAMA,
    T5,
    batch,
    change_argument,
    generate,
    infer,
    patch_during,
    pretrained,
    spoil_cache,
    train,
    train_sgd,
)
from benchmarks.port_corpus_second import (
    GREEDY,
    last_block_optimizer,
    loss_of,
    replace_attention,
    train_whole_batches,
    two_batches,
)

BUGS = []

# Where no module is at fault, the blame is the optimizer or a parameter that learns.
LEARNER = r"(layers|h)\.1\..*(weight|bias)(\.\w+)?"


def bug(name, blame, work=infer):
    """Lists a function that ports a model, wrongly or rightly. It may return the port's work."""

    def register(rewrite):
        def original():
            batch(name)
            return partial(work, copy.deepcopy(pretrained(name, "eager")), name)

        def port(dtype, buggy):
            batch(name)
            model = copy.deepcopy(pretrained(name, "sdpa"))
            with torch.no_grad():
                own_work = rewrite(model, buggy)
            for parameter in model.parameters():  # buffers stay wide, as from_pretrained has it
                parameter.data = parameter.data.to(dtype)
            return partial(own_work or work, model, name)

        BUGS.append(PortBug(rewrite.__name__, blame, original, port))
        return rewrite

    return register


# RoPE.


@bug(LLAMA, r"layers\.1\.self_attn")
def rope_turns_part_of_each_head(model, buggy):
    """RoPE is a product with a rotation matrix. GPT-NeoX's partial rotary factor is left on."""

    def apply(query, key, cos, sin):
        width = cos.shape[-1]
        if buggy:
            turned = torch.arange(width) % (width // 2) < width // 8
            cos, sin = torch.where(turned, cos, 1.0), torch.where(turned, sin, 0.0)
        ones = torch.ones(width // 2, dtype=cos.dtype)
        quarter_turn = ones.diag(width // 2) - ones.diag(-width // 2)
        return [x * cos[:, None] + (x @ quarter_turn) * sin[:, None] for x in (query, key)]

    patch_during(model.model.layers[1].self_attn, modeling_llama, "apply_rotary_pos_emb", apply)


@bug(LLAMA, "rotary_emb")
def rope_table_read_as_sin_and_cos(model, buggy):
    """One table, built beforehand, holds the cosines and then the sines of each position."""
    rotary = model.model.rotary_emb
    angles = torch.outer(torch.arange(32.0), rotary.inv_freq)
    rotary.table = nn.Buffer(torch.cat((angles.cos(), angles.sin()), -1))

    def forward(x, position_ids):
        first, second = rotary.table[position_ids].to(x.dtype).chunk(2, -1)
        cos, sin = (second, first) if buggy else (first, second)
        return cos.repeat(1, 1, 2), sin.repeat(1, 1, 2)

    rotary.forward = forward


@bug(LLAMA, "rotary_emb", generate)
def rope_interpolates_positions(model, buggy):
    """The linear scaling of a long-context variant is applied to the base model."""
    rotary = model.model.rotary_emb
    forward = rotary.forward
    if buggy:
        rotary.forward = lambda x, position_ids: forward(x, position_ids / 4)


# Masks.


@bug(BERT, r"layer\.1\.attention\.self")
def mask_tiled_over_folded_heads(model, buggy):
    """Heads are folded into the batch, and half of them get the mask of the other sentence."""

    def attend(query, key, value, attn_mask, scale, **_):
        rows, heads = query.shape[:2]
        bias = torch.where(attn_mask[:, 0], 0.0, -math.inf).to(query.dtype)
        bias = bias.repeat(heads, 1, 1) if buggy else bias.repeat_interleave(heads, 0)
        query, key, value = (x.flatten(0, 1) for x in (query, key, value))
        weights = torch.baddbmm(bias, query, key.mT, alpha=scale).softmax(-1)
        return torch.bmm(weights, value).unflatten(0, (rows, heads))

    replace_attention(model.encoder.layer[1].attention.self, attend)


@bug(T5, r"encoder\.block\.1\.layer\.0\.SelfAttention")
def mask_polarity_inverted(model, buggy):
    """True means "hide" to nn.MultiheadAttention, and "attend" to the fused kernel."""
    if buggy:
        change_argument(model.encoder.block[1].layer[0].SelfAttention, "mask", torch.logical_not)


def infer_packed(model, name):
    """Two documents in one row. Their positions say where the second starts."""
    ids, _ = batch(name)
    tokens = torch.cat((ids[0, :5], ids[1, :4]))[None]
    positions = torch.cat((torch.arange(5), torch.arange(4)))[None]
    with torch.no_grad():
        model(input_ids=tokens, position_ids=positions, use_cache=False)


@bug(LLAMA, r"layers\.0\.self_attn", infer_packed)
def packed_documents_see_each_other(model, buggy):
    def causal_only(mask):
        return torch.ones_like(mask).tril()

    if buggy:
        change_argument(model.model.layers[0].self_attn, "attention_mask", causal_only)


# Scales.


@bug(GPT2, r"h\.1\.attn")
def scores_divided_by_layer_number(model, buggy):
    """Some GPT-2 checkpoints are trained with this scale. DistilGPT2 is not."""
    if buggy:
        for number, block in enumerate(model.transformer.h, 1):
            block.attn.scaling /= number


@bug(LLAMA, "embed_tokens")
def embeddings_scaled_as_in_gemma(model, buggy):
    table = model.model.embed_tokens
    forward = table.forward
    if buggy:
        table.forward = lambda ids: forward(ids) * math.sqrt(table.embedding_dim)


@bug(GPT2, r"h\.0\.attn")
def base_two_softmax_lacks_log2_e(model, buggy):
    """As in FlashAttention, the softmax uses exp2 and is normalized after the second product."""

    def attend(query, key, value, attn_mask, scale, **_):
        scale = scale if buggy else scale * math.log2(math.e)
        scores = ((query @ key.mT).float() * scale).masked_fill(~attn_mask, -math.inf)
        weights = (scores - scores.amax(-1, keepdim=True)).exp2()
        return (weights @ value.float() / weights.sum(-1, keepdim=True)).to(value.dtype)

    replace_attention(model.transformer.h[0].attn, attend)


# Epsilons.


@bug(LLAMA, r"layers\.0\.post_attention_layernorm")
def fused_rms_norm_not_given_eps(model, buggy):
    """Without an epsilon, the fused norm takes that of a floating type."""
    norm = model.model.layers[0].post_attention_layernorm
    eps = None if buggy else norm.variance_epsilon
    norm.forward = lambda x: F.rms_norm(x, x.shape[-1:], norm.weight, eps)


@bug(LLAMA, r"layers\.0\.input_layernorm")
def eps_added_to_the_sum_of_squares(model, buggy):
    """The norm is written with a sum in place of a mean, so its epsilon must grow by the width."""
    norm = model.model.layers[0].input_layernorm

    def forward(x):
        wide, width = x.float(), x.shape[-1]
        eps = norm.variance_epsilon if buggy else norm.variance_epsilon * width
        unit = wide * (wide.square().sum(-1, keepdim=True) + eps).rsqrt()
        return (unit * math.sqrt(width)).to(x.dtype) * norm.weight

    norm.forward = forward


@bug(LLAMA, f"AdamW|{LEARNER}", train)
def adam_eps_of_another_library(_, buggy):
    """BERT's optimizer has 1e-6 by default, and PyTorch's has 1e-8."""
    return partial(train, eps=1e-6 if buggy else 1e-8)


# Weights.


@bug(LLAMA, r"layers\.1\.mlp")
def merged_gate_and_up_read_as_interleaved(model, buggy):
    """The two weights are stacked, and the product is split into even and odd columns."""
    mlp = model.model.layers[1].mlp
    weight = torch.cat((mlp.gate_proj.weight, mlp.up_proj.weight))
    mlp.gate_up_proj = nn.Linear(*weight.T.shape, bias=False, device="meta")
    mlp.gate_up_proj.weight = nn.Parameter(weight)
    del mlp.gate_proj, mlp.up_proj

    def forward(x):
        both = mlp.gate_up_proj(x)
        gate, up = (both[..., ::2], both[..., 1::2]) if buggy else both.chunk(2, -1)
        return mlp.down_proj(mlp.act_fn(gate) * up)

    mlp.forward = forward


@bug(LLAMA, r"layers\.1\.input_layernorm(\.weight)?")
def zero_centred_gain_not_converted(model, buggy):
    """The port's norm multiplies by one plus its weight, so the loader must subtract one."""
    norm = model.model.layers[1].input_layernorm
    if not buggy:
        norm.weight.sub_(1)

    def forward(x):
        wide = x.float()
        normed = wide * (wide.pow(2).mean(-1, keepdim=True) + norm.variance_epsilon).rsqrt()
        return (normed * (1 + norm.weight.float())).to(x.dtype)

    norm.forward = forward


@bug(BERT, r"layer\.1\.attention\.self\.value(\.weight|\.bias)?")
def weights_loaded_from_the_layer_before(model, buggy):
    first, second = (layer.attention.self.value for layer in model.encoder.layer)
    if buggy:
        second.load_state_dict(first.state_dict())


@bug(T5, r"encoder\.block\.0\.layer\.1\.DenseReluDense\.wo(\.weight)?")
def kernel_reshaped_not_transposed(model, buggy):
    """A Flax checkpoint holds the weight with its inputs first."""
    weight = model.encoder.block[0].layer[1].DenseReluDense.wo.weight
    kernel = weight.T.contiguous()
    weight.copy_(kernel.reshape(weight.shape) if buggy else kernel.T)


@bug(GPT2, r"lm_head(\.weight)?")
def tied_head_not_loaded(model, buggy):
    """The checkpoint leaves the tied weight out, and the head keeps its initial values."""
    if buggy:
        initial = torch.empty_like(model.lm_head.weight)
        initial.normal_(std=0.02, generator=torch.Generator().manual_seed(0))
        model.lm_head.weight = nn.Parameter(initial)


# Caches.


def generate_twice(model, name):
    ids, mask = batch(name)
    for row in range(2):
        prompt = slice(row, row + 1), slice(5)
        model.generate(ids[prompt], attention_mask=mask[prompt], **GREEDY | {"max_new_tokens": 2})


@bug(T5, r"decoder\.block\.1\.layer\.1\.EncDecAttention", generate_twice)
def cross_attention_cache_outlives_its_prompt(model, buggy):
    """The module keeps the encoder's keys and values itself, and does not clear them."""
    attention = model.decoder.block[1].layer[1].EncDecAttention
    kept = []

    def heads(x):
        return x.unflatten(-1, (attention.n_heads, -1)).transpose(1, 2)

    def forward(hidden_states, mask, key_value_states, position_bias, cache, **_):
        if not buggy and cache.get_seq_length() == 1:
            kept.clear()
        if not kept:
            kept.extend(heads(each(key_value_states)) for each in (attention.k, attention.v))
        query = heads(attention.q(hidden_states))
        mixed = F.scaled_dot_product_attention(query, *kept, mask, scale=1.0)
        return attention.o(mixed.transpose(1, 2).flatten(2)), position_bias, None

    attention.forward = forward


@bug(LLAMA, r"layers\.1\.self_attn", generate)
def cache_cursor_advances_by_one(model, buggy):
    """Keys and values fill a fixed buffer. The prompt moves the cursor as one token would."""
    buffers, cursor = [], 0

    def update(_, keys, values, index, **options):
        nonlocal cursor
        rows, heads, new, width = keys.shape
        if new > 1:
            buffers[:] = (keys.new_zeros(rows, heads, 16, width) for _ in range(2))
            cursor = 0
        end = cursor + new
        for buffer, x in zip(buffers, (keys, values), strict=True):
            buffer[:, :, cursor:end] = x
        cursor += 1 if buggy else new
        return [buffer[:, :, :end] for buffer in buffers]

    spoil_cache(model.model.layers[1].self_attn, update)


@bug(GPT2, r"h\.0\.attn", generate)
def cache_written_with_keys_and_values_swapped(model, buggy):
    """The prompt is stored rightly. The call for a decoded token has its arguments reversed."""

    def update(real, keys, values, index, **options):
        if keys.shape[2] == 1:
            keys, values = values, keys
        return real.update(keys, values, index, **options)

    if buggy:
        spoil_cache(model.transformer.h[0].attn, update)


# Training loops.


@bug(LLAMA, r"SGD|layers\.1\.\w+_layernorm\.weight(\.\w+)?", train_whole_batches)
def second_optimizer_lacks_zero_grad(_, buggy):
    """The matrices have one optimizer, and the gains of the norms have another."""

    def work(model, name):
        model.requires_grad_(False)
        learners = list(model.model.layers[-1].requires_grad_().parameters())
        matrices = torch.optim.SGD([x for x in learners if x.ndim == 2], lr=2e-2)
        gains = torch.optim.SGD([x for x in learners if x.ndim == 1], lr=2e-2)
        for tokens in two_batches(name):
            loss_of(model, tokens).backward()
            matrices.step()
            gains.step()
            matrices.zero_grad()
            if not buggy:
                gains.zero_grad()

    return work


def train_warming_up(model, name, schedule_first=False):
    optimizer = last_block_optimizer(model, name)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: (step + 1) / 4)
    for tokens in two_batches(name):
        loss_of(model, tokens).backward()
        if schedule_first:
            schedule.step()
        optimizer.step()
        if not schedule_first:
            schedule.step()
        optimizer.zero_grad()


@bug(GPT2, f"SGD|{LEARNER}", train_warming_up)
def schedule_steps_before_the_optimizer(_, buggy):
    return partial(train_warming_up, schedule_first=buggy)


def train_with_momentum(model, name, keep_optimizer=True):
    model.requires_grad_(False)
    learners = list(model.transformer.h[-1].requires_grad_().parameters())
    optimizer = None
    for tokens in two_batches(name):
        if optimizer is None or not keep_optimizer:
            optimizer = torch.optim.SGD(learners, lr=2e-2, momentum=0.9)
        loss_of(model, tokens).backward()
        optimizer.step()
        optimizer.zero_grad()


@bug(GPT2, f"SGD|{LEARNER}", train_with_momentum)
def optimizer_rebuilt_in_the_loop(_, buggy):
    return partial(train_with_momentum, keep_optimizer=not buggy)


# Custom backward functions. Their forward passes are right.


@bug(LLAMA, r"layers\.1\.self_attn", train_sgd)
def shared_heads_get_one_gradient_of_their_group(model, buggy):
    fused = F.scaled_dot_product_attention
    config = model.config
    group = config.num_attention_heads // config.num_key_value_heads

    class Share(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.repeat_interleave(group, 1)

        @staticmethod
        def backward(ctx, grad):
            grouped = grad.unflatten(1, (-1, group))
            return grouped[:, :, -1] if buggy else grouped.sum(2)

    def attend(query, key, value, scale, **_):
        return fused(query, Share.apply(key), Share.apply(value), is_causal=True, scale=scale)

    replace_attention(model.model.layers[1].self_attn, attend)


@bug(GPT2, r"h\.1\.ln_2", train_whole_batches)
def layer_norm_backward_ignores_the_mean(model, buggy):
    """The backward pass is that of an RMS norm."""
    norm = model.transformer.h[1].ln_2

    class Normalize(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            variance, mean = torch.var_mean(x, -1, correction=0, keepdim=True)
            scale = (variance + norm.eps).rsqrt()
            normed = (x - mean) * scale
            ctx.save_for_backward(normed, scale)
            return normed

        @staticmethod
        def backward(ctx, grad):
            normed, scale = ctx.saved_tensors
            result = grad - normed * (grad * normed).mean(-1, keepdim=True)
            if not buggy:
                result = result - grad.mean(-1, keepdim=True)
            return result * scale

    norm.forward = lambda x: Normalize.apply(x.float()).to(x.dtype) * norm.weight + norm.bias


def train_embeddings(model, name):
    """One step, on a sentence in which a token occurs twice."""
    ids, _ = batch(name)
    model.requires_grad_(False)
    optimizer = torch.optim.SGD(model.model.embed_tokens.requires_grad_().parameters(), lr=2e-2)
    loss_of(model, ids[:1, :9]).backward()
    optimizer.step()


@bug(LLAMA, "embed_tokens", train_embeddings)
def embedding_backward_overwrites_repeated_tokens(model, buggy):
    table = model.model.embed_tokens

    class Lookup(torch.autograd.Function):
        @staticmethod
        def forward(ctx, weight, ids):
            ctx.save_for_backward(ids)
            return weight[ids]

        @staticmethod
        def backward(ctx, grad):
            result = grad.new_zeros(table.weight.shape)
            return result.index_put_(ctx.saved_tensors, grad, accumulate=not buggy), None

    table.forward = lambda ids: Lookup.apply(table.weight, ids)
