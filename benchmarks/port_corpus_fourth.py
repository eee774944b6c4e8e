"""More port bugs, for `python -m benchmarks.port_bugs benchmarks.port_corpus_fourth`.

The bugs and their blame are model-written, without sight of adump's source: the model had read the
manual's page on ports, the scoring and the first three corpora. Each blame was fixed before any
diff ran.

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
    swap,
    train,
    train_sgd,
)
from benchmarks.port_corpus_second import (
    GREEDY,
    last_block_optimizer,
    linear,
    loss_of,
    merge_heads,
    replace_attention,
    train_clipped,
    train_on_answers,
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


# RoPE.


@bug(LLAMA, r"layers\.0\.self_attn")
def complex_rope_skips_the_keys(model, buggy):
    """RoPE is a product of complex numbers, as in Meta's code. The rotated keys are dropped."""

    def apply(query, key, cos, sin):
        turn = torch.complex(*(table[:, None].float().chunk(2, -1)[0] for table in (cos, sin)))

        def rotate(x):
            product = torch.complex(*x.float().chunk(2, -1)) * turn
            return torch.cat((product.real, product.imag), -1).to(x.dtype)

        return rotate(query), key if buggy else rotate(key)

    patch_during(model.model.layers[0].self_attn, modeling_llama, "apply_rotary_pos_emb", apply)


@bug(LLAMA, r"layers\.\d\.self_attn")
def rotate_half_lacks_its_minus(model, buggy):
    if buggy:
        patch_during(model, modeling_llama, "rotate_half", lambda x: x.roll(x.shape[-1] // 2, -1))


@bug(LLAMA, r"rotary_emb(\.inv_freq)?", generate)
def rope_exponents_include_the_endpoint(model, buggy):
    """The exponents come from a linspace, which ends at one where they should stop short of it."""
    theta, width = model.config.rope_parameters["rope_theta"], model.config.head_dim
    if buggy:
        model.model.rotary_emb.inv_freq.copy_(theta ** -torch.linspace(0, 1, width // 2))


# Masks.


@bug(GPT2, r"h\.\d\.attn")
def padding_mask_replaces_the_causal_one(model, buggy):
    """The fused kernel is causal only when it has no mask, and it is given the padding alone."""
    if buggy:
        for block in model.transformer.h:
            change_argument(block.attn, "attention_mask", lambda mask: mask[:, :, -1:])


@bug(BERT, r"layer\.0\.attention\.self")
def length_mask_lets_one_pad_in(model, buggy):
    """The port's attention takes each sentence's length in place of a mask."""
    fused = F.scaled_dot_product_attention

    def attend(query, key, value, attn_mask, scale, **_):
        lengths = attn_mask[:, :, :1].sum(-1, keepdim=True)
        positions = torch.arange(key.shape[2])
        hidden = positions > lengths if buggy else positions >= lengths
        bias = hidden.to(query.dtype) * torch.finfo(query.dtype).min
        return fused(query, key, value, bias, scale=scale)

    replace_attention(model.encoder.layer[0].attention.self, attend)


def infer_from_start_token(model, name):
    ids, mask = batch(name)
    with torch.no_grad():
        model(input_ids=ids, attention_mask=mask, decoder_input_ids=F.pad(ids[:, :4], (1, 0)))


@bug(T5, "decoder", infer_from_start_token)
def start_token_masked_as_padding(model, buggy):
    """The decoder makes its mask from its tokens, but T5 starts with the padding token."""
    forward = model.decoder.forward

    def with_own_mask(input_ids, **options):
        options["attention_mask"] = input_ids != model.config.pad_token_id
        return forward(input_ids=input_ids, **options)

    if buggy:
        model.decoder.forward = with_own_mask


# Scales.


@bug(BERT, r"layer\.1\.attention\.self")
def scale_follows_the_padded_head(model, buggy):
    """Heads are padded to a width that the kernel supports, which changes its default scale."""
    fused, padded_width = F.scaled_dot_product_attention, 64

    def attend(query, key, value, attn_mask, scale, **_):
        width = query.shape[-1]
        padded = (F.pad(x, (0, padded_width - width)) for x in (query, key, value))
        return fused(*padded, attn_mask, scale=None if buggy else scale)[..., :width]

    replace_attention(model.encoder.layer[1].attention.self, attend)


@bug(T5, r"encoder\.block\.1\.layer\.1\.DenseReluDense\.wo")
def partial_products_averaged(model, buggy):
    """The layer is split as for tensor parallelism, and its reduction is a mean, not a sum."""
    layer = model.encoder.block[1].layer[1].DenseReluDense.wo

    def forward(x):
        shards = zip(x.chunk(2, -1), layer.weight.chunk(2, -1), strict=True)
        products = torch.stack([F.linear(part, weight) for part, weight in shards])
        return products.mean(0) if buggy else products.sum(0)

    layer.forward = forward


@bug(LLAMA, "rotary_emb")
def yarn_attention_factor_left_on(model, buggy):
    """The frequencies are the base model's, but the factor is that for four times the context."""
    if buggy:
        model.model.rotary_emb.attention_scaling = 1 + 0.1 * math.log(4)


# Epsilons.


@bug(LLAMA, r"layers\.0\.input_layernorm")
def eps_is_a_floor_not_a_term(model, buggy):
    """The norm is written with a vector's length, which is clamped as `F.normalize` does it."""
    norm = model.model.layers[0].input_layernorm

    def forward(x):
        root = torch.linalg.vector_norm(x.float(), dim=-1, keepdim=True) / math.sqrt(x.shape[-1])
        least = torch.full_like(root, math.sqrt(norm.variance_epsilon))
        root = torch.maximum(root, least) if buggy else torch.hypot(root, least)
        return (x / root).to(x.dtype) * norm.weight

    norm.forward = forward


@bug(GPT2, r"h\.1\.ln_1")
def layer_norm_has_the_eps_of_keras(model, buggy):
    if buggy:
        model.transformer.h[1].ln_1.eps = 1e-3


@bug(LLAMA, f"AdamW|{LEARNER}", train)
def adam_eps_inside_the_root(_, buggy):
    """The port has an optimizer of its own, with the settings of PyTorch's."""
    beta1, beta2, eps, decay = 0.9, 0.999, 1e-8, 1e-2

    class AdamW(torch.optim.Optimizer):
        def __init__(self, parameters, lr):
            super().__init__(parameters, {"lr": lr})

        @torch.no_grad()
        def step(self):
            (group,) = self.param_groups
            for parameter in group["params"]:
                state, grad = self.state[parameter], parameter.grad
                state["step"] = state.get("step", 0) + 1
                state["mean"] = beta1 * state.get("mean", 0) + (1 - beta1) * grad
                state["square"] = beta2 * state.get("square", 0) + (1 - beta2) * grad * grad
                mean = state["mean"] / (1 - beta1 ** state["step"])
                square = state["square"] / (1 - beta2 ** state["step"])
                root = (square + eps).sqrt() if buggy else square.sqrt() + eps
                parameter.sub_(mean / root + decay * parameter, alpha=group["lr"])

    return partial(train, optimizer=AdamW)


# Weights.


@bug(BERT, r"layer\.0\.output\.LayerNorm(\.weight|\.bias)?")
def gamma_and_beta_swapped(model, buggy):
    """A TensorFlow checkpoint lists its variables by name, so beta comes before gamma."""
    norm = model.encoder.layer[0].output.LayerNorm
    if buggy:
        swap(norm.weight, norm.bias)


@bug(LLAMA, r"layers\.1\.mlp\.down_proj(\.weight)?")
def shards_joined_in_alphabetical_order(model, buggy):
    """Shards 10 and 11 sort before shard 2."""
    weight = model.model.layers[1].mlp.down_proj.weight
    shards = weight.chunk(12, -1)
    order = sorted(range(len(shards)), key=str if buggy else int)
    weight.copy_(torch.cat([shards[index] for index in order], -1))


@bug(BERT, r"layer\.0\.attention\.self\.(qkv(\.bias)?|(query|key|value)\.bias)")
def merged_qkv_bias_not_packed_by_head(model, buggy):
    """As in Megatron, each head's Q, K and V are adjacent. Only the weight is converted to that."""
    attention = model.encoder.layer[0].attention.self
    heads = attention.num_attention_heads

    def pack(tensors):
        return torch.stack([x.unflatten(0, (heads, -1)) for x in tensors], 1).flatten(0, 2)

    parts = attention.query, attention.key, attention.value
    weights, biases = [x.weight for x in parts], [x.bias for x in parts]
    attention.qkv = linear(pack(weights), torch.cat(biases) if buggy else pack(biases))
    del attention.query, attention.key, attention.value

    def forward(hidden_states, attention_mask, **_):
        packed = attention.qkv(hidden_states).unflatten(-1, (heads, -1)).transpose(1, 2)
        mixed = F.scaled_dot_product_attention(*packed.chunk(3, -1), attention_mask)
        return merge_heads(mixed), None

    attention.forward = forward


# Caches.


def search_beams(model, name):
    ids, mask = batch(name)
    settings = GREEDY | {"max_new_tokens": 4, "num_beams": 2}
    model.generate(ids[:1, :3], attention_mask=mask[:1, :3], **settings)


@bug(GPT2, r"h\.1\.attn", search_beams)
def cache_does_not_follow_the_beams(model, buggy):
    """The module reads a copy of its keys and values, which the search does not reorder."""
    kept = []

    def update(real, keys, values, index, **options):
        real.update(keys, values, index, **options)
        if keys.shape[2] == 1:
            keys, values = torch.cat((kept[0], keys), 2), torch.cat((kept[1], values), 2)
        kept[:] = keys, values
        return keys, values

    if buggy:
        spoil_cache(model.transformer.h[1].attn, update)


@bug(GPT2, r"h\.0\.attn", generate)
def cache_read_before_it_is_written(model, buggy):
    """A decoded token attends to the past, but not to itself."""

    def update(real, keys, values, index, **options):
        if keys.shape[2] > 1:
            return real.update(keys, values, index, **options)
        past = real.layers[index].keys, real.layers[index].values
        real.update(keys, values, index, **options)
        return past

    if buggy:
        spoil_cache(model.transformer.h[0].attn, update)


@bug(LLAMA, r"layers\.1\.self_attn", generate)
def paged_cache_decodes_without_its_page_table(model, buggy):
    """A decoded token is written at its position, and read from the slot that the table gives."""
    page_size, pages = 4, (2, 0, 3, 1)
    pools, length = [], 0

    def update(_, keys, values, index, **options):
        nonlocal length
        rows, heads, new, width = keys.shape
        if new > 1:
            shape = rows, heads, len(pages) * page_size, width
            pools[:] = keys.new_zeros(shape), values.new_zeros(shape)
            length = 0
        length += new
        positions = torch.arange(length)
        slots = torch.tensor(pages)[positions // page_size] * page_size + positions % page_size
        written = positions if buggy and new == 1 else slots
        for pool, x in zip(pools, (keys, values), strict=True):
            pool.index_copy_(2, written[-new:], x)
        return [pool.index_select(2, slots) for pool in pools]

    spoil_cache(model.model.layers[1].self_attn, update)


# Training loops. No module is at fault, so the blame is the optimizer or a parameter that learns.


def train_after_trial(model, name, clear=True):
    """A trial pass, as to measure memory or to compile, comes before the first step."""
    optimizer = last_block_optimizer(model, name)
    ids, _ = batch(name)
    loss_of(model, ids[:1, 4:9]).backward()
    if clear:
        optimizer.zero_grad()
    for tokens in two_batches(name):
        loss_of(model, tokens).backward()
        optimizer.step()
        optimizer.zero_grad()


@bug(LLAMA, f"SGD|{LEARNER}", train_after_trial)
def no_zero_grad_after_a_trial_pass(_, buggy):
    return partial(train_after_trial, clear=not buggy)


@bug(GPT2, f"SGD|{LEARNER}", train_whole_batches)
def accumulation_steps_one_row_early(_, buggy):
    """The port accumulates two rows for each step, and tests `index % 2` with an index from 0."""

    def work(model, name):
        optimizer = last_block_optimizer(model, name)
        rows = torch.cat(two_batches(name)).split(1)
        for index, row in enumerate(rows, 0 if buggy else 1):
            (loss_of(model, row) / 2).backward()
            if index % 2 == 0:
                optimizer.step()
                optimizer.zero_grad()

    return work


@bug(LLAMA, f"SGD|{LEARNER}", train_clipped)
def each_gradient_clipped_by_its_own_norm(_, buggy):
    """That is what `clipnorm` means in Keras. PyTorch clips by the norm of all gradients."""

    def work(model, name):
        optimizer = last_block_optimizer(model, name)
        parameters = optimizer.param_groups[0]["params"]
        for tokens in two_batches(name):
            loss_of(model, tokens).backward()
            for clipped in parameters if buggy else [parameters]:
                nn.utils.clip_grad_norm_(clipped, 1.0)
            optimizer.step()
            optimizer.zero_grad()

    return work


# Custom backward functions. Their forward passes are right.


@bug(LLAMA, "LlamaForCausalLM", train_on_answers)
def loss_backward_keeps_ignored_tokens(model, buggy):
    class CrossEntropy(torch.autograd.Function):
        @staticmethod
        def forward(ctx, logits, labels):
            counted, targets = labels != -100, labels.clamp(min=0)
            ctx.save_for_backward(logits, targets, counted)
            losses = logits.logsumexp(-1, keepdim=True) - logits.gather(-1, targets)
            return (losses * counted).sum() / counted.sum()

        @staticmethod
        def backward(ctx, grad):
            logits, targets, counted = ctx.saved_tensors
            result = logits.softmax(-1).scatter_add(-1, targets, -counted.to(logits.dtype))
            if not buggy:
                result = result * counted
            return result * (grad / counted.sum()), None

    def loss(logits, labels, **_):
        return CrossEntropy.apply(logits[:, :-1].float(), labels[:, 1:, None])

    model.loss_function = loss


@bug(LLAMA, r"layers\.1\.mlp", train_sgd)
def swiglu_backward_reads_an_overwritten_gate(model, buggy):
    """To save memory, the gate's gradient is written over the gate, which is still needed."""
    mlp = model.model.layers[1].mlp

    class SwiGLU(torch.autograd.Function):
        @staticmethod
        def forward(ctx, gate, up):
            ctx.save_for_backward(gate, up)
            return F.silu(gate) * up

        @staticmethod
        def backward(ctx, grad):
            gate, up = ctx.saved_tensors
            sigmoid = gate.sigmoid()
            grad_gate = grad * up * sigmoid * (1 + gate * (1 - sigmoid))
            if buggy:
                grad_gate = gate.copy_(grad_gate)
            return grad_gate, grad * gate * sigmoid

    mlp.forward = lambda x: mlp.down_proj(SwiGLU.apply(mlp.gate_proj(x), mlp.up_proj(x)))


@bug(GPT2, r"h\.1\.attn\.c_proj", train_whole_batches)
def input_gradient_lacks_a_transpose(model, buggy):
    """The formula is that for a Linear's weight. This Conv1D is square, so the shapes still fit."""

    class Affine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight, bias):
            ctx.save_for_backward(x, weight)
            return torch.einsum("bti,io->bto", x, weight) + bias

        @staticmethod
        def backward(ctx, grad):
            x, weight = ctx.saved_tensors
            grad_x = grad @ (weight if buggy else weight.T)
            return grad_x, torch.einsum("bti,bto->io", x, grad), grad.sum((0, 1))

    layer = model.transformer.h[1].attn.c_proj
    layer.forward = lambda x: Affine.apply(x, layer.weight, layer.bias)
