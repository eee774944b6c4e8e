"""More port bugs, for `python -m benchmarks.port_bugs benchmarks.port_corpus_second`.

The bugs and their blame are model-written, without sight of adump's source: the model had read the
manual, the scoring and the first corpus. Each blame was fixed before any diff ran.

The models are those of the first corpus. Here most ports rewrite a module or the training loop,
and the mended port keeps the rewrite, so it is a right program that differs from the original.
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
    swap,
    train_sgd,
)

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


def replace_attention(module, attend):
    patch_during(module, F, "scaled_dot_product_attention", attend)


def linear(weight, bias):
    layer = nn.Linear(*weight.T.shape, device="meta")
    layer.weight, layer.bias = nn.Parameter(weight.contiguous()), nn.Parameter(bias)
    return layer


def rotate(x, cos, sin):
    """RoPE on the two halves of each head, from the first half of the tables."""
    cos, sin = (table[:, None, :, : x.shape[-1] // 2] for table in (cos, sin))
    first, second = x.chunk(2, -1)
    return torch.cat((first * cos - second * sin, second * cos + first * sin), -1)


def project_heads(attention, x):
    projections = attention.q_proj, attention.k_proj, attention.v_proj
    return [each(x).unflatten(-1, (-1, attention.head_dim)).transpose(1, 2) for each in projections]


def merge_heads(x):
    return x.transpose(1, 2).flatten(2)


# RoPE.


@bug(LLAMA, "rotary_emb")
def rope_exponent_lacks_factor_two(model, buggy):
    theta, width = model.config.rope_parameters["rope_theta"], model.config.head_dim

    def forward(x, position_ids):
        exponents = torch.arange(width // 2) * (1 if buggy else 2) / width
        angles = (position_ids[..., None] / theta**exponents).repeat(1, 1, 2)
        return angles.cos().to(x.dtype), angles.sin().to(x.dtype)

    model.model.rotary_emb.forward = forward


@bug(LLAMA, r"layers\.0\.self_attn")
def rope_in_place_reads_rotated_half(model, buggy):
    def turn(x, cos, sin):
        x = x.clone()
        first, second = x.chunk(2, -1)
        kept = first if buggy else first.clone()
        first.copy_(first * cos - second * sin)
        second.copy_(second * cos + kept * sin)
        return x

    def apply(query, key, cos, sin):
        cos, sin = (table[:, None].chunk(2, -1)[0] for table in (cos, sin))
        return turn(query, cos, sin), turn(key, cos, sin)

    patch_during(model.model.layers[0].self_attn, modeling_llama, "apply_rotary_pos_emb", apply)


@bug(LLAMA, r"layers\.1\.self_attn")
def rope_applied_to_values(model, buggy):
    attention = model.model.layers[1].self_attn

    def forward(hidden_states, position_embeddings, attention_mask, cache, **_):
        query, key, value = project_heads(attention, hidden_states)
        query, key = rotate(query, *position_embeddings), rotate(key, *position_embeddings)
        if buggy:
            value = rotate(value, *position_embeddings)
        key, value = cache.update(key, value, attention.layer_idx)
        mixed = F.scaled_dot_product_attention(query, key, value, attention_mask, enable_gqa=True)
        return attention.o_proj(merge_heads(mixed)), None

    attention.forward = forward


# Masks.


@bug(BERT, r"layer\.0\.attention\.self")
def padding_masks_queries_not_keys(model, buggy):
    def attend(query, key, value, attn_mask, scale, **_):
        real = attn_mask[:, :, :1]
        scores = torch.einsum("bhqd,bhkd->bhqk", query, key) * scale
        scores = scores.masked_fill(~(real.mT if buggy else real), torch.finfo(scores.dtype).min)
        return torch.einsum("bhqk,bhkd->bhqd", scores.softmax(-1), value)

    replace_attention(model.encoder.layer[0].attention.self, attend)


@bug(GPT2, r"h\.1\.attn")
def masked_scores_set_to_zero(model, buggy):
    def attend(query, key, value, attn_mask, scale, **_):
        scores = torch.where(attn_mask, query @ key.mT * scale, 0.0 if buggy else -math.inf)
        return scores.softmax(-1) @ value

    replace_attention(model.transformer.h[1].attn, attend)


@bug(T5, r"decoder\.block\.0\.layer\.1\.EncDecAttention")
def cross_attention_made_causal(model, buggy):
    def additive(mask):
        allowed = mask.tril() if buggy else mask
        return torch.zeros_like(mask, dtype=model.dtype).masked_fill(~allowed, -math.inf)

    change_argument(model.decoder.block[0].layer[1].EncDecAttention, "mask", additive)


# Scales and epsilons.


@bug(BERT, r"layer\.1\.attention\.self")
def query_scaled_twice(model, buggy):
    fused = F.scaled_dot_product_attention

    def attend(query, key, value, scale, **options):
        return fused(query * scale, key, value, scale=None if buggy else 1.0, **options)

    replace_attention(model.encoder.layer[1].attention.self, attend)


@bug(T5, "T5ForConditionalGeneration")
def untied_head_input_rescaled(model, buggy):
    """The first T5 scales what its tied head reads. Flan-T5 does not."""
    model.config.scale_decoder_outputs = buggy


@bug(LLAMA, r"layers\.0\.input_layernorm")
def eps_outside_the_root(model, buggy):
    norm = model.model.layers[0].input_layernorm
    eps = norm.variance_epsilon

    def forward(x):
        wide = x.float()
        square = (wide * wide).sum(-1, keepdim=True) / x.shape[-1]
        root = square.sqrt() + eps if buggy else (square + eps).sqrt()
        return (wide / root * norm.weight).to(x.dtype)

    norm.forward = forward


@bug(GPT2, r"h\.0\.ln_1")
def eps_left_out(model, buggy):
    norm = model.transformer.h[0].ln_1

    def forward(x):
        variance, mean = torch.var_mean(x.float(), -1, correction=0, keepdim=True)
        normed = (x - mean) * (variance if buggy else variance + norm.eps).rsqrt()
        return torch.addcmul(norm.bias, normed.to(x.dtype), norm.weight)

    norm.forward = forward


# Weights.


@bug(GPT2, r"h\.0\.attn\.c_proj(\.weight)?")
def square_conv1d_not_transposed(model, buggy):
    """Every Conv1D becomes a Linear. A transpose that is chosen by shape skips the square one."""
    block = model.transformer.h[0]
    for parent in (block.attn, block.mlp):
        for name, old in list(parent.named_children()):
            if name.startswith("c_"):
                skipped = buggy and old.nx == old.nf
                setattr(parent, name, linear(old.weight if skipped else old.weight.T, old.bias))


@bug(BERT, r"layer\.1\.attention\.self")
def fused_qkv_split_in_wrong_order(model, buggy):
    """The weights are packed as Q, K and V, and the product is read as Q, V and K."""
    attention = model.encoder.layer[1].attention.self
    parts = attention.query, attention.key, attention.value
    attention.qkv = linear(torch.cat([x.weight for x in parts]), torch.cat([x.bias for x in parts]))
    del attention.query, attention.key, attention.value

    def forward(hidden_states, attention_mask, **_):
        packed = attention.qkv(hidden_states).unflatten(-1, (3, attention.num_attention_heads, -1))
        query, second, third = packed.permute(2, 0, 3, 1, 4)
        key, value = (third, second) if buggy else (second, third)
        return merge_heads(F.scaled_dot_product_attention(query, key, value, attention_mask)), None

    attention.forward = forward


@bug(T5, r"decoder\.block\.1\.layer\.[01]\.(Self|EncDec)Attention\.o(\.weight)?")
def self_and_cross_outputs_swapped(model, buggy):
    own, cross, _ = model.decoder.block[1].layer
    if buggy:
        swap(own.SelfAttention.o.weight, cross.EncDecAttention.o.weight)


@bug(BERT, r"token_type_embeddings(\.weight)?")
def token_types_not_loaded(model, buggy):
    if buggy:
        table = model.embeddings.token_type_embeddings.weight
        table.normal_(std=0.02, generator=torch.Generator().manual_seed(0))


# KV caches and positions in generation.


GREEDY = {"max_new_tokens": 3, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}


def generate_left_padded(model, name):
    ids, _ = batch(name)
    prompts = torch.stack((ids[0, :6], F.pad(ids[1, :4], (2, 0))))
    mask = torch.tensor([[1, 1, 1, 1, 1, 1], [0, 0, 1, 1, 1, 1]])
    model.generate(prompts, attention_mask=mask, **GREEDY)


def generate_after_prefix(model, name):
    """Without a prefix, the cut T5 repeats its start token, and positions make no difference."""
    ids, mask = batch(name)
    prefix = F.pad(ids[1:, :3], (1, 0))
    model.generate(ids[:1, :6], attention_mask=mask[:1, :6], decoder_input_ids=prefix, **GREEDY)


@bug(LLAMA, r"layers\.0\.self_attn", generate)
def keys_cached_before_rope(model, buggy):
    """The prompt is computed rightly. Later steps read its keys unrotated."""
    attention = model.model.layers[0].self_attn

    def forward(hidden_states, position_embeddings, cache, **_):
        query, raw, value = project_heads(attention, hidden_states)
        query, key = rotate(query, *position_embeddings), rotate(raw, *position_embeddings)
        keys, values = cache.update(raw if buggy else key, value, attention.layer_idx)
        new = key.shape[2]
        keys = torch.cat((keys[:, :, :-new], key), 2)
        mixed = F.scaled_dot_product_attention(
            query, keys, values, is_causal=new > 1, enable_gqa=True
        )
        return attention.o_proj(merge_heads(mixed)), None

    attention.forward = forward


@bug(LLAMA, r"layers\.1\.self_attn", generate)
def causal_mask_aligned_top_left(model, buggy):
    """The mask ignores the cache's length, so a decoded token sees only the first key."""
    fused = F.scaled_dot_product_attention

    def attend(query, key, value, scale, **_):
        new, seen = query.shape[2], key.shape[2]
        mask = torch.ones(new, seen, dtype=torch.bool).tril(0 if buggy else seen - new)
        return fused(query, key, value, mask, scale=scale, enable_gqa=True)

    replace_attention(model.model.layers[1].self_attn, attend)


@bug(GPT2, r"h\.0\.attn", generate)
def static_cache_reads_an_empty_slot(model, buggy):
    """Keys and values fill a buffer of fixed length, and the bound on its slots is off by one."""
    fused, slots = F.scaled_dot_product_attention, 16

    def attend(query, key, value, scale, **_):
        new, seen = query.shape[2], key.shape[2]
        key, value = (F.pad(x, (0, 0, 0, slots - seen)) for x in (key, value))
        slot = torch.arange(slots)[None]
        if new > 1:
            mask = slot <= torch.arange(new)[:, None]
        else:
            mask = slot <= seen if buggy else slot < seen
        return fused(query, key, value, mask, scale=scale)

    replace_attention(model.transformer.h[0].attn, attend)


@bug(T5, r"decoder\.block\.0\.layer\.0\.SelfAttention", generate_after_prefix)
def relative_bias_ignores_the_past(model, buggy):
    """The whole table is built, and its first rows are taken where the last are due."""
    attention = model.decoder.block[0].layer[0].SelfAttention
    compute = attention.compute_bias

    def compute_bias(new, seen, device, **_):
        table = compute(seen, seen, device)
        return table[:, :, :new] if buggy else table[:, :, -new:]

    attention.compute_bias = compute_bias


@bug(GPT2, "transformer", generate_left_padded)
def positions_count_left_padding(model, buggy):
    forward = model.transformer.forward

    def with_own_positions(input_ids, attention_mask, **options):
        counted = torch.ones_like(attention_mask) if buggy else attention_mask
        options["position_ids"] = (counted.cumsum(-1) - 1).clamp(min=0)[:, -input_ids.shape[1] :]
        return forward(input_ids, attention_mask=attention_mask, **options)

    model.transformer.forward = with_own_positions


# Training loops. No module is at fault, so the blame is the optimizer or a parameter that learns.

LEARNER = r"SGD|(layers|h)\.1\..*(weight|bias)(\.\w+)?"


def last_block_optimizer(model, name):
    blocks = model.model.layers if name == LLAMA else model.transformer.h
    model.requires_grad_(False)
    return torch.optim.SGD(blocks[-1].requires_grad_().parameters(), lr=2e-2)


def loss_of(model, tokens, labels=None):
    labels = tokens if labels is None else labels
    return model(input_ids=tokens, labels=labels, use_cache=False).loss


def two_batches(name):
    ids, _ = batch(name)
    return ids[:, :5].clone(), ids[0, :10].view(2, 5).flip(-1)


def train_whole_batches(model, name):
    optimizer = last_block_optimizer(model, name)
    for tokens in two_batches(name):
        loss_of(model, tokens).backward()
        optimizer.step()
        optimizer.zero_grad()


def train_accumulating(model, name, clear_each_row=False):
    optimizer = last_block_optimizer(model, name)
    for tokens in two_batches(name):
        for index, row in enumerate(tokens.split(1)):
            if index == 0 or clear_each_row:
                optimizer.zero_grad()
            (loss_of(model, row) / len(tokens)).backward()
        optimizer.step()


def train_on_answers(model, name, weigh=None):
    """The rows' prompts have no labels, and differ in length. With `weigh`, a row at a time."""
    optimizer = last_block_optimizer(model, name)
    for tokens in two_batches(name):
        labels = tokens.clone()
        labels[0, :1] = labels[1, :3] = -100
        if weigh is None:
            loss_of(model, tokens, labels).backward()
        else:
            counts = (labels != -100).sum(-1).tolist()
            for row, answer, count in zip(tokens.split(1), labels.split(1), counts, strict=True):
                (loss_of(model, row, answer) * weigh(count, counts)).backward()
        optimizer.step()
        optimizer.zero_grad()


def train_clipped(model, name, loss_scale=None, clip_first=False):
    optimizer = last_block_optimizer(model, name)
    parameters = optimizer.param_groups[0]["params"]
    for tokens in two_batches(name):
        loss = loss_of(model, tokens)
        (loss * loss_scale if loss_scale else loss).backward()
        if clip_first:
            nn.utils.clip_grad_norm_(parameters, 1.0)
        if loss_scale:
            for parameter in parameters:
                parameter.grad /= loss_scale
        if not clip_first:
            nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()


@bug(GPT2, LEARNER, train_accumulating)
def zero_grad_between_micro_batches(_, buggy):
    return partial(train_accumulating, clear_each_row=buggy)


@bug(LLAMA, LEARNER, train_whole_batches)
def accumulated_loss_not_averaged(_, buggy):
    def work(model, name):
        optimizer = last_block_optimizer(model, name)
        for tokens in two_batches(name):
            for row in tokens.split(1):
                loss = loss_of(model, row)
                (loss if buggy else loss / len(tokens)).backward()
            optimizer.step()
            optimizer.zero_grad()

    return work


@bug(LLAMA, LEARNER, train_on_answers)
def accumulation_takes_mean_of_means(_, buggy):
    def weigh(count, counts):
        return 1 / len(counts) if buggy else count / sum(counts)

    return partial(train_on_answers, weigh=weigh)


@bug(GPT2, LEARNER, train_clipped)
def clipped_before_unscaling(_, buggy):
    return partial(train_clipped, loss_scale=128, clip_first=buggy)


# Custom backward functions. Their forward passes are right.


@bug(LLAMA, r"layers\.1\.self_attn", train_sgd)
def rope_backward_turns_forwards(model, buggy):
    class Rope(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, cos, sin):
            ctx.save_for_backward(cos, sin)
            return rotate(x, cos, sin)

        @staticmethod
        def backward(ctx, grad):
            cos, sin = ctx.saved_tensors
            return rotate(grad, cos, sin if buggy else -sin), None, None

    def apply(query, key, cos, sin):
        return Rope.apply(query, cos, sin), Rope.apply(key, cos, sin)

    patch_during(model.model.layers[1].self_attn, modeling_llama, "apply_rotary_pos_emb", apply)


@bug(GPT2, r"h\.1\.attn", train_whole_batches)
def attention_backward_lacks_the_scale(model, buggy):
    class Attention(torch.autograd.Function):
        @staticmethod
        def forward(ctx, query, key, value, scale):
            scores = query @ key.mT * scale
            future = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
            weights = scores.masked_fill(future, -math.inf).softmax(-1)
            mixed = weights @ value
            ctx.save_for_backward(query, key, value, weights, mixed)
            ctx.scale = scale
            return mixed

        @staticmethod
        def backward(ctx, grad):
            query, key, value, weights, mixed = ctx.saved_tensors
            scores = weights * (grad @ value.mT - (grad * mixed).sum(-1, keepdim=True))
            if not buggy:
                scores = scores * ctx.scale
            return scores @ key, scores.mT @ query, weights.mT @ grad, None

    def attend(query, key, value, scale, **_):
        return Attention.apply(query, key, value, scale)

    replace_attention(model.transformer.h[1].attn, attend)


@bug(GPT2, r"h\.1\.mlp\.c_fc", train_whole_batches)
def bias_gradient_averaged(model, buggy):
    class Affine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight, bias):
            ctx.save_for_backward(x, weight)
            return x @ weight + bias

        @staticmethod
        def backward(ctx, grad):
            x, weight = ctx.saved_tensors
            rows = grad.flatten(0, -2)
            bias = rows.mean(0) if buggy else rows.sum(0)
            return grad @ weight.T, x.flatten(0, -2).T @ rows, bias

    layer = model.transformer.h[1].mlp.c_fc
    layer.forward = lambda x: Affine.apply(x, layer.weight, layer.bias)
