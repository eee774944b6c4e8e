"""More port bugs, for `python -m benchmarks.port_bugs benchmarks.port_corpus_fifth`.

The bugs and their blame are model-written, without sight of adump's source: the model had read the
manual's page on ports, the scoring and the first four corpora. Each blame was fixed before any diff
ran.

The models are those of the first corpus, and every port starts from fused attention. Most ports
also rewrite a module or the training loop, and the mended port keeps the rewrite.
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
    generate,
    infer,
    patch_during,
    pretrained,
    spoil_cache,
    train_sgd,
)
from benchmarks.port_corpus_second import (
    generate_after_prefix,
    loss_of,
    replace_attention,
    train_whole_batches,
    two_batches,
)
from benchmarks.port_corpus_third import LEARNER

BUGS = []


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


# RoPE and positions.


@bug(LLAMA, r"layers\.1\.self_attn")
def rope_takes_heads_for_positions(model, buggy):
    """The port's RoPE expects positions before heads, and its caller does not transpose."""

    def turn(x, cos, sin):
        cos, sin = (table[:, : x.shape[1], None] for table in (cos, sin))
        return x * cos + modeling_llama.rotate_half(x) * sin

    def apply(query, key, cos, sin):
        if buggy:
            return [turn(x, cos, sin) for x in (query, key)]
        return [turn(x.transpose(1, 2), cos, sin).transpose(1, 2) for x in (query, key)]

    patch_during(model.model.layers[1].self_attn, modeling_llama, "apply_rotary_pos_emb", apply)


@bug(LLAMA, "rotary_emb", generate)
def decoded_position_is_the_new_length(model, buggy):
    """The module counts tokens itself. A decoded token's position is one less than the count."""
    rotary = model.model.rotary_emb
    tables, length = rotary.forward, 0

    def forward(x, position_ids):
        nonlocal length
        if x.shape[1] > 1:
            length = x.shape[1]
            return tables(x, torch.arange(length)[None])
        length += 1
        return tables(x, torch.tensor([[length if buggy else length - 1]]))

    rotary.forward = forward


def infer_long_answer(model, name):
    ids, mask = batch(name)
    with torch.no_grad():
        model(input_ids=ids, attention_mask=mask, decoder_input_ids=F.pad(ids, (1, 0)))


@bug(T5, r"decoder\.block\.0\.layer\.0\.SelfAttention", infer_long_answer)
def decoder_buckets_are_bidirectional(model, buggy):
    """Half of the buckets are kept for the future. Only distances above eight get another one."""
    attention = model.decoder.block[0].layer[0].SelfAttention
    bucket = attention._relative_position_bucket
    if buggy:
        attention._relative_position_bucket = lambda offsets, **_: bucket(offsets)


# Masks.


@bug(GPT2, r"h\.1\.attn")
def causal_mask_restarts_in_each_tile(model, buggy):
    """Queries are taken a tile at a time, and their indices lack the tile's offset."""
    fused, tile = F.scaled_dot_product_attention, 8

    def attend(query, key, value, attn_mask, scale, **_):
        real, columns = attn_mask[:, :, -1:], torch.arange(key.shape[2])
        outputs = []
        for index, part in enumerate(query.split(tile, 2)):
            rows = torch.arange(part.shape[2]) + (0 if buggy else index * tile)
            outputs.append(fused(part, key, value, real & (columns <= rows[:, None]), scale=scale))
        return torch.cat(outputs, 2)

    replace_attention(model.transformer.h[1].attn, attend)


@bug(T5, "decoder")
def decoder_drops_the_encoders_mask(model, buggy):
    """The decoder takes the mask and does not use it, so every cross-attention reads padding."""
    forward = model.decoder.forward
    if buggy:
        model.decoder.forward = lambda encoder_attention_mask, **options: forward(**options)


@bug(BERT, r"layer\.0\.attention\.self")
def mask_after_softmax_not_renormalized(model, buggy):
    def attend(query, key, value, attn_mask, scale, **_):
        weights = (query @ key.mT * scale).softmax(-1) * attn_mask
        if not buggy:
            weights = weights / weights.sum(-1, keepdim=True)
        return weights @ value

    replace_attention(model.encoder.layer[0].attention.self, attend)


# Scales.


@bug(BERT, r"layer\.1\.attention\.self")
def online_softmax_keeps_a_stale_sum(model, buggy):
    """When a tile of keys raises the maximum, the output is rescaled and the denominator is not."""
    tile = 8

    def attend(query, key, value, attn_mask, scale, **_):
        peak = torch.full((*query.shape[:-1], 1), -math.inf)
        total, mixed = torch.zeros_like(peak), torch.zeros(query.shape)
        tiles = key.split(tile, 2), value.split(tile, 2), attn_mask.split(tile, 3)
        for keys, values, mask in zip(*tiles, strict=True):
            scores = (query.float() @ keys.float().mT * scale).masked_fill(~mask, -math.inf)
            previous, peak = peak, torch.maximum(peak, scores.amax(-1, keepdim=True))
            weights, shrink = (scores - peak).exp(), (previous - peak).exp()
            total = (total if buggy else total * shrink) + weights.sum(-1, keepdim=True)
            mixed = mixed * shrink + weights @ values.float()
        return (mixed / total).to(query.dtype)

    replace_attention(model.encoder.layer[1].attention.self, attend)


@bug(GPT2, r"h\.0\.mlp\.c_proj")
def bias_added_by_every_shard(model, buggy):
    """The layer is split as for tensor parallelism, so its bias belongs after the reduction."""
    layer = model.transformer.h[0].mlp.c_proj

    def forward(x):
        shards = zip(x.chunk(2, -1), layer.weight.chunk(2), strict=True)
        first, second = (part @ weight for part, weight in shards)
        if buggy:
            return (first + layer.bias) + (second + layer.bias)
        return first + second + layer.bias

    layer.forward = forward


@bug(LLAMA, r"layers\.\d\.self_attn")
def scores_capped_as_in_gemma(model, buggy):
    """The attention is taken from a port of Gemma 2, and its soft cap is left on."""
    cap, groups = 50.0, model.config.num_key_value_heads

    def attend(query, key, value, attn_mask, scale, **_):
        query = query.unflatten(1, (groups, -1))
        key, value = (x[:, :: x.shape[1] // groups] for x in (key, value))
        scores = torch.einsum("bghqd,bgkd->bghqk", query, key).float() * scale
        if buggy:
            scores = (scores / cap).tanh() * cap
        weights = scores.masked_fill(~attn_mask[:, None], -math.inf).softmax(-1)
        return torch.einsum("bghqk,bgkd->bghqd", weights.to(value.dtype), value).flatten(1, 2)

    for layer in model.model.layers:
        replace_attention(layer.self_attn, attend)


# Epsilons and norms.


@bug(LLAMA, r"layers\.0\.post_attention_layernorm")
def eps_not_scaled_with_the_input(model, buggy):
    """The input is scaled down so that its squares fit in float16. The epsilon must follow."""
    norm, divisor = model.model.layers[0].post_attention_layernorm, 8
    eps = norm.variance_epsilon if buggy else norm.variance_epsilon / divisor**2
    norm.forward = lambda x: F.rms_norm(x / divisor, x.shape[-1:], norm.weight, eps)


@bug(GPT2, "ln_f")
def eps_passed_as_the_momentum(model, buggy):
    """The norm is built from a batch norm, whose momentum comes before its epsilon."""
    norm = model.transformer.ln_f
    settings = (norm.eps, 0.1) if buggy else (0.1, norm.eps)

    def forward(x):
        tokens = x.reshape(1, -1, x.shape[-1])
        normed = F.batch_norm(tokens, None, None, None, None, True, *settings)
        return normed.view_as(x) * norm.weight + norm.bias

    norm.forward = forward


@bug(BERT, r"layer\.0\.attention\.output\.LayerNorm")
def variance_counts_the_padded_lanes(model, buggy):
    """Rows are padded with zeros to a power of two. Once centred, the padding is not zero."""
    norm, lanes = model.encoder.layer[0].attention.output.LayerNorm, 512

    def forward(x):
        width = x.shape[-1]
        padded = F.pad(x.float(), (0, lanes - width))
        centred = padded - padded.sum(-1, keepdim=True) / width
        if not buggy:
            centred = torch.where(torch.arange(lanes) < width, centred, 0.0)
        variance = centred.square().sum(-1, keepdim=True) / width
        normed = centred[..., :width] / (variance + norm.eps).sqrt()
        return (normed * norm.weight + norm.bias).to(x.dtype)

    norm.forward = forward


# Weights.


@bug(T5, r"decoder\.block\.0\.layer\.0\.SelfAttention\.relative_attention_bias(\.weight)?")
def decoder_shares_the_encoders_position_bias(model, buggy):
    """Layers share the table within a stack. The port shares it between the stacks too."""
    source, target = (x.block[0].layer[0].SelfAttention for x in (model.encoder, model.decoder))
    if buggy:
        target.relative_attention_bias.weight = source.relative_attention_bias.weight


@bug(GPT2, r"h\.1\.mlp\.c_fc(\.bias)?")
def norm_bias_folded_through_the_scaled_weight(model, buggy):
    """A norm's gain and bias are folded into the next layer. The bias needs the unscaled weight."""
    block = model.transformer.h[1]
    norm, layer = block.ln_2, block.mlp.c_fc
    scaled = norm.weight[:, None] * layer.weight
    layer.bias.add_(norm.bias @ (scaled if buggy else layer.weight))
    layer.weight.copy_(scaled)
    block.ln_2 = nn.LayerNorm(norm.normalized_shape, norm.eps, elementwise_affine=False)


@bug(LLAMA, r"layers\.0\.self_attn\.v_proj(\.weight)?")
def value_weights_repeated_by_row(model, buggy):
    """The loader gives each query head its own keys and values. It must repeat whole heads."""
    attention = model.model.layers[0].self_attn
    copies, attention.num_key_value_groups = attention.num_key_value_groups, 1
    for layer in (attention.k_proj, attention.v_proj):
        rows = 1 if buggy and layer is attention.v_proj else attention.head_dim
        repeated = layer.weight.unflatten(0, (-1, rows)).repeat_interleave(copies, 0)
        layer.weight = nn.Parameter(repeated.flatten(0, 1))
        layer.out_features *= copies


# Caches.


def decode_after_rejected_draft(model, name):
    """As in speculative decoding, the last two tokens of a pass are taken back."""
    ids, _ = batch(name)
    with torch.no_grad():
        cache = model(input_ids=ids[:1, :6], use_cache=True).past_key_values
        cache.crop(-2)
        model(input_ids=ids[1:, 2:3], cache=cache, use_cache=True)


@bug(LLAMA, r"layers\.0\.self_attn", decode_after_rejected_draft)
def cache_keeps_rejected_tokens(model, buggy):
    """The module reads a copy of its keys and values, and does not cut it to the cache's length."""
    kept = []

    def update(real, keys, values, index, **options):
        length = real.get_seq_length(index)
        real.update(keys, values, index, **options)
        if length:
            past = kept if buggy else [x[:, :, :length] for x in kept]
            keys, values = torch.cat((past[0], keys), 2), torch.cat((past[1], values), 2)
        kept[:] = keys, values
        return keys, values

    spoil_cache(model.model.layers[0].self_attn, update)


@bug(GPT2, r"h\.1\.attn", generate)
def cache_holds_a_reused_buffer(model, buggy):
    """Decoded tokens pass through one buffer. The cache lists it, where it should list a copy."""
    entries, staging = [], None

    def update(_, keys, values, index, **options):
        nonlocal staging
        pair = torch.stack((keys, values))
        if keys.shape[2] > 1:
            entries[:] = [pair]
            staging = torch.zeros_like(pair[..., :1, :])
        else:
            staging.copy_(pair)
            entries.append(staging if buggy else staging.clone())
        return torch.cat(entries, -2).unbind()

    spoil_cache(model.transformer.h[1].attn, update)


@bug(T5, r"decoder\.block\.1\.layer\.0\.SelfAttention", generate_after_prefix)
def cache_puts_the_newest_token_first(model, buggy):
    """Under RoPE the order of a cache does not matter. T5's position bias depends on it."""
    attention = model.decoder.block[1].layer[0].SelfAttention
    kept = []

    def forward(hidden_states, position_bias, **_):
        query, *pair = (
            each(hidden_states).unflatten(-1, (attention.n_heads, -1)).transpose(1, 2)
            for each in (attention.q, attention.k, attention.v)
        )
        new = query.shape[2]
        if new > 1:
            kept.clear()
        kept.insert(0 if buggy else len(kept), torch.stack(pair))
        keys, values = torch.cat(kept, -2)
        seen = keys.shape[2]
        future = torch.ones(new, seen, dtype=torch.bool).triu(seen - new + 1)
        bias = position_bias.masked_fill(future, -math.inf)
        mixed = F.scaled_dot_product_attention(query, keys, values, bias, scale=1.0)
        return attention.o(mixed.transpose(1, 2).flatten(2)), position_bias, None

    attention.forward = forward


# Training loops. No module is at fault, so the blame is the optimizer or a parameter that learns.


def embedding_loss(model, tokens):
    """The cosine of the two rows' mean embeddings, which training pushes apart."""
    first, second = model(input_ids=tokens).last_hidden_state.float().mean(1)
    return F.cosine_similarity(first, second, dim=0)


def train_encoder(model, name):
    model.requires_grad_(False)
    optimizer = torch.optim.SGD(model.encoder.layer[-1].requires_grad_().parameters(), lr=0.1)
    for tokens in two_batches(name):
        embedding_loss(model, tokens).backward()
        optimizer.step()
        optimizer.zero_grad()


@bug(BERT, r"SGD|layer\.1\..*(weight|bias)(\.\w+)?", train_encoder)
def zero_grad_called_on_a_submodule(_, buggy):
    """The loop began by training the attention alone, and still clears only its gradients."""

    def work(model, name):
        model.requires_grad_(False)
        block = model.encoder.layer[-1].requires_grad_()
        optimizer = torch.optim.SGD(block.parameters(), lr=0.1)
        for tokens in two_batches(name):
            (block.attention if buggy else block).zero_grad()
            embedding_loss(model, tokens).backward()
            optimizer.step()

    return work


def train_with_decay(model, name, decay_vectors=False):
    model.requires_grad_(False)
    learners = list(model.transformer.h[-1].requires_grad_().parameters())
    groups = [
        {"params": [x for x in learners if x.ndim == 2]},
        {"params": [x for x in learners if x.ndim == 1]},
    ]
    if not decay_vectors:
        groups[1]["weight_decay"] = 0.0
    optimizer = torch.optim.SGD(groups, lr=2e-2, weight_decay=0.1)
    for tokens in two_batches(name):
        loss_of(model, tokens).backward()
        optimizer.step()
        optimizer.zero_grad()


@bug(GPT2, r"SGD|h\.1\.(ln_\d\.weight|.*bias)(\.\w+)?", train_with_decay)
def biases_and_norms_decay_too(_, buggy):
    return partial(train_with_decay, decay_vectors=buggy)


@bug(LLAMA, f"SGD|{LEARNER}", train_sgd)
def momentum_starts_as_an_alias_of_the_gradient(_, buggy):
    """The port's own optimizer clears gradients in place, and with them its momentum."""
    momentum = 0.9

    class SGD(torch.optim.Optimizer):
        def __init__(self, parameters, lr):
            super().__init__(parameters, {"lr": lr})

        @torch.no_grad()
        def step(self):
            (group,) = self.param_groups
            for parameter in group["params"]:
                state, grad = self.state[parameter], parameter.grad
                if state:
                    state["velocity"] = momentum * state["velocity"] + grad
                else:
                    state["velocity"] = grad if buggy else grad.clone()
                parameter.sub_(state["velocity"], alpha=group["lr"])

        def zero_grad(self):
            super().zero_grad(set_to_none=False)

    return partial(train_sgd, optimizer=lambda parameters, lr, **_: SGD(parameters, lr))


# Backward passes. The forward passes are right.


def train_position_bias(model, name):
    """One step, in which only the encoder's table of relative positions learns."""
    ids, _ = batch(name)
    model.requires_grad_(False)
    table = model.encoder.block[0].layer[0].SelfAttention.relative_attention_bias
    optimizer = torch.optim.SGD(table.requires_grad_().parameters(), lr=1.0)
    model(input_ids=ids[:1, :8], labels=ids[1:, :4], use_cache=False).loss.backward()
    optimizer.step()


@bug(T5, r"encoder\.block\.1\.layer\.0\.SelfAttention", train_position_bias)
def attention_gives_its_bias_no_gradient(model, buggy):
    """The kernel takes the position bias for a constant, as it does a mask."""
    fused = F.scaled_dot_product_attention

    def attend(query, key, value, attn_mask, **options):
        return fused(query, key, value, attn_mask.detach(), **options)

    if buggy:
        replace_attention(model.encoder.block[1].layer[0].SelfAttention, attend)


@bug(GPT2, r"h\.1\.attn", train_whole_batches)
def softmax_backward_keeps_only_the_diagonal(model, buggy):
    """The derivative is that of a sigmoid, and leaves out how the weights of a row compete."""

    class Softmax(torch.autograd.Function):
        @staticmethod
        def forward(ctx, scores):
            weights = scores.softmax(-1)
            ctx.save_for_backward(weights)
            return weights

        @staticmethod
        def backward(ctx, grad):
            (weights,) = ctx.saved_tensors
            product = grad * weights
            return product - weights * (product if buggy else product.sum(-1, keepdim=True))

    def attend(query, key, value, scale, **_):
        length = query.shape[2]
        future = torch.full((length, length), -math.inf, dtype=query.dtype).triu(1)
        return Softmax.apply(query @ key.mT * scale + future) @ value

    replace_attention(model.transformer.h[1].attn, attend)


@bug(BERT, r"layer\.1\.intermediate\.intermediate_act_fn", train_encoder)
def gelu_backward_reads_the_output(model, buggy):
    """A ReLU may save its output in place of its input. A GELU may not."""

    class GELU(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            output = F.gelu(x)
            ctx.save_for_backward(output if buggy else x)
            return output

        @staticmethod
        def backward(ctx, grad):
            x = ctx.saved_tensors[0].float()
            below = (1 + (x / math.sqrt(2)).erf()) / 2
            density = (-x * x / 2).exp() / math.sqrt(2 * math.pi)
            return (grad * (below + x * density)).to(grad.dtype)

    model.encoder.layer[1].intermediate.intermediate_act_fn.forward = GELU.apply
