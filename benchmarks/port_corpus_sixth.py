"""A held-out corpus of 24 port bugs, three of each of eight kinds, in four pretrained models.

    python -m benchmarks.port_bugs benchmarks.port_corpus_sixth --mended

The bugs and their blame are model-written, without sight of adump's source, its manual or the
other corpora. Each blame was fixed before any diff was run.

The original is the float32 model with eager attention. A port has fused attention and its own
version of one part, which is wrong if `buggy` and right otherwise.
"""

import copy
import math
import re
from functools import partial

import torch
from torch.nn import functional
from transformers.models.llama.modeling_llama import rotate_half
from transformers.models.t5.modeling_t5 import T5Attention

from benchmarks.port_bugs import PortBug
from benchmarks.port_corpus import BERT, GPT2, LLAMA, T5, batch, pretrained

PROMPT_LENGTH = 5
DECODED_TOKENS = 3
TRAINING_STEPS = 2
SGD_RATE = 0.01
ADAM_RATE = 1e-3
WEIGHT_DECAY = 0.1
IGNORED_LABEL = -100

BERT_ATTENTION = r"layer\.\d+\.attention\.self"
GPT2_ATTENTION = r"h\.\d+\.attn"
LLAMA_ATTENTION = r"layers\.\d+\.self_attn"
LLAMA_NORMS = r"input_layernorm|post_attention_layernorm|model\.norm"
T5_ATTENTION = r"SelfAttention|EncDecAttention"


def matching(named, pattern):
    """The modules or parameters whose path ends in `pattern`."""
    found = [item for path, item in named if re.fullmatch(rf"(.*\.)?(?:{pattern})", path)]
    if not found:
        raise ValueError(f"No path ends in {pattern!r}.")
    return found


def modules(model, pattern):
    return matching(model.named_modules(), pattern)


def replace_forward(model, pattern, function, **options):
    for module in modules(model, pattern):
        module.forward = partial(function, module, **options)


# The work to record. Each function sets it up and returns it.


def model_inputs(name):
    ids, mask = batch(name)
    inputs = {"input_ids": ids, "attention_mask": mask}
    if name == T5:
        inputs["decoder_input_ids"] = functional.pad(ids[:, :-1], (1, 0))
    if name != BERT:
        inputs["use_cache"] = False
    return inputs


def forward_pass(model, name, buggy):
    inputs = model_inputs(name)
    return torch.no_grad()(lambda: model(**inputs)[0])


def decoding(model, name, buggy):
    """Fill the cache from a prompt, then decode token by token.

    The tokens fed back are the sentence's own, so that rounding cannot choose another text.
    """
    ids = batch(name)[0][:1]
    pieces = ids[:, : PROMPT_LENGTH + DECODED_TOKENS].split(
        [PROMPT_LENGTH] + [1] * DECODED_TOKENS, 1
    )

    @torch.no_grad()
    def run():
        cache, logits = None, []
        ids_keyword, source = "input_ids", {}
        if name == T5:
            ids_keyword, source = "decoder_input_ids", {"encoder_outputs": model.encoder(ids)}
        for piece in pieces:
            output = model(**{ids_keyword: piece}, **source, cache=cache, use_cache=True)
            cache = output.cache
            logits.append(output.logits[:, -1])
        return torch.stack(logits)

    return run


def loss_of(model, name, inputs):
    """Cross-entropy over the real tokens; for BERT, the distance between the sentence vectors."""
    output = model(**inputs)[0].float()
    mask = inputs["attention_mask"]
    if name == BERT:
        first, second = (output * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        return 1 - functional.cosine_similarity(first, second, dim=0)
    labels = inputs["input_ids"].masked_fill(mask == 0, IGNORED_LABEL)
    if name != T5:
        output, labels = output[:, :-1], labels[:, 1:]
    return functional.cross_entropy(output.flatten(0, 1), labels.flatten())


def training(learning, loop):
    """Two steps of `loop`, in which only the parameters that match `learning` learn."""

    def set_up(model, name, buggy):
        model.requires_grad_(False)
        parameters = matching(model.named_parameters(), learning)
        for parameter in parameters:
            parameter.requires_grad_(True)
        return partial(loop, partial(loss_of, model, name), model_inputs(name), parameters, buggy)

    return set_up


def plain_loop(loss, inputs, parameters, buggy):
    optimizer = torch.optim.SGD(parameters, lr=SGD_RATE)
    for _ in range(TRAINING_STEPS):
        optimizer.zero_grad()
        loss(inputs).backward()
        optimizer.step()
    return parameters


def loop_without_zero_grad(loss, inputs, parameters, buggy):
    optimizer = torch.optim.SGD(parameters, lr=SGD_RATE)
    for _ in range(TRAINING_STEPS):
        if not buggy:
            optimizer.zero_grad()
        loss(inputs).backward()
        optimizer.step()
    return parameters


def loop_with_coupled_decay(loss, inputs, parameters, buggy):
    adam = torch.optim.Adam if buggy else torch.optim.AdamW
    optimizer = adam(parameters, lr=ADAM_RATE, weight_decay=WEIGHT_DECAY)
    for _ in range(TRAINING_STEPS):
        optimizer.zero_grad()
        loss(inputs).backward()
        optimizer.step()
    return parameters


def loop_that_clips_too_early(loss, inputs, parameters, buggy):
    optimizer = torch.optim.SGD(parameters, lr=SGD_RATE)
    for _ in range(TRAINING_STEPS):
        optimizer.zero_grad()
        value = loss(inputs)
        if buggy:
            torch.nn.utils.clip_grad_norm_(parameters, max_norm=1.0)
        value.backward()
        if not buggy:
            torch.nn.utils.clip_grad_norm_(parameters, max_norm=1.0)
        optimizer.step()
    return parameters


# Attention as a porter writes it. `slip` names the mistake; without one, the code is right.


def split_heads(states, head_size):
    return states.unflatten(-1, (-1, head_size)).transpose(1, 2)


def merge_heads(states):
    return states.transpose(1, 2).flatten(2)


def rotate_neighbours(states, cos, sin):
    """RoPE on channels 2i and 2i + 1, as in Meta's checkpoints, not on i and i + half."""
    half = states.shape[-1] // 2
    cos, sin = cos[..., :half], sin[..., :half]
    even, odd = states[..., 0::2], states[..., 1::2]
    return torch.stack((even * cos - odd * sin, odd * cos + even * sin), -1).flatten(-2)


def rotate_halves(states, cos, sin):
    return states * cos + rotate_half(states) * sin


def llama_attention(
    self, hidden_states, position_embeddings, attention_mask=None, cache=None, *, slip, **_
):
    query, unrotated_key, value = (
        split_heads(projection(hidden_states), self.head_dim)
        for projection in (self.q_proj, self.k_proj, self.v_proj)
    )
    cos, sin = (table[:, None] for table in position_embeddings)
    rotate = rotate_neighbours if slip == "interleaved" else rotate_halves
    query, key = rotate(query, cos, sin), rotate(unrotated_key, cos, sin)
    if cache is not None and slip == "unrotated cache":
        stored, value = cache.update(unrotated_key, value, self.layer_idx)
        key = torch.cat((stored[:, :, : -key.shape[2]], key), 2)
    elif cache is not None:
        key, value = cache.update(key, value, self.layer_idx)
    is_causal = attention_mask is None and query.shape[2] > 1
    output = functional.scaled_dot_product_attention(
        query, key, value, attention_mask, is_causal=is_causal, enable_gqa=True
    )
    return self.o_proj(merge_heads(output)), None


def gpt2_attention(self, hidden_states, cache=None, attention_mask=None, *, slip, **_):
    query, key, value = (
        split_heads(part, self.head_dim) for part in self.c_attn(hidden_states).chunk(3, -1)
    )
    if cache is not None:
        key, value = cache.update(key, value, self.layer_idx)
    # The fused causal mask is aligned to the top left: a lone query sees only the first key.
    is_causal = attention_mask is None and (slip == "always causal" or query.shape[2] > 1)
    scale = None if slip == "scaled twice" else 1.0
    output = functional.scaled_dot_product_attention(
        query * self.scaling, key, value, attention_mask, is_causal=is_causal, scale=scale
    )
    return self.resid_dropout(self.c_proj(merge_heads(output))), None


def bert_attention(self, hidden_states, attention_mask=None, *, slip, **_):
    query, key, value = (
        split_heads(projection(hidden_states), self.attention_head_size)
        for projection in (self.query, self.key, self.value)
    )
    if slip == "float mask":
        attention_mask = attention_mask.to(query.dtype)
    width = self.all_head_size if slip == "model width" else self.attention_head_size
    output = functional.scaled_dot_product_attention(
        query, key, value, attention_mask, scale=1 / math.sqrt(width)
    )
    return merge_heads(output), None


def t5_attention(
    self, hidden_states, mask=None, key_value_states=None, position_bias=None, *, slip, **_
):
    """T5's attention without a cache."""
    source = hidden_states if key_value_states is None else key_value_states
    query = split_heads(self.q(hidden_states), self.key_value_proj_dim)
    key = split_heads(self.k(source), self.key_value_proj_dim)
    value = split_heads(self.v(source), self.key_value_proj_dim)
    lengths = query.shape[2], key.shape[2]
    if position_bias is None and self.has_relative_attention_bias:
        position_bias = self.compute_bias(*lengths)
    elif position_bias is None:
        position_bias = query.new_zeros(1, self.n_heads, *lengths)
    if mask is None and self.is_causal:
        mask = torch.ones(lengths, dtype=torch.bool).tril()
    bias = position_bias.detach() if slip == "constant bias" else position_bias
    if mask is not None and slip != "no mask":
        bias = torch.where(mask, bias, torch.finfo(bias.dtype).min)
    scale = None if slip == "default scale" else 1.0
    output = functional.scaled_dot_product_attention(query, key, value, bias, scale=scale)
    return self.o(merge_heads(output)), position_bias, None


def attention_with(function, pattern, slip):
    def edit(model, buggy):
        replace_forward(model, pattern, function, slip=slip if buggy else None)

    return edit


# Other edits that turn the model into a port.


def unchanged(model, buggy):
    """The model is right; the mistake is in the training loop."""


def default_rope_base(model, buggy):
    base = 10_000 if buggy else model.config.rope_parameters["rope_theta"]
    size = model.config.head_dim
    model.model.rotary_emb.inv_freq = 1 / base ** (torch.arange(0, size, 2).float() / size)


def interleaved_rope_tables(model, buggy):
    def forward(self, states, position_ids):
        angles = position_ids[..., None].float() * self.inv_freq
        angles = angles.repeat_interleave(2, -1) if buggy else angles.repeat(1, 1, 2)
        return angles.cos().to(states.dtype), angles.sin().to(states.dtype)

    replace_forward(model, "rotary_emb", forward)


def default_rms_norm_eps(model, buggy):
    for norm in modules(model, LLAMA_NORMS):
        norm.variance_epsilon = 1e-6 if buggy else model.config.rms_norm_eps


def default_layer_norm_eps(model, buggy):
    for norm in modules(model, "LayerNorm"):
        norm.eps = 1e-5 if buggy else model.config.layer_norm_eps


def eps_outside_the_root(model, buggy):
    def forward(self, states):
        centered = states.float() - states.float().mean(-1, keepdim=True)
        variance = centered.square().mean(-1, keepdim=True)
        deviation = variance.sqrt() + self.eps if buggy else (variance + self.eps).sqrt()
        return (centered / deviation * self.weight + self.bias).to(states.dtype)

    replace_forward(model, "ln_[12f]", forward)


def square_weight_not_transposed(model, buggy):
    """Load each Conv1D into a Linear. The buggy loader transposes only if the shapes differ."""
    for parent in modules(model, r"attn|mlp"):
        for name in ("c_attn", "c_fc", "c_proj"):
            if (source := getattr(parent, name, None)) is None:
                continue
            linear = torch.nn.Linear(*source.weight.shape)
            fits = source.weight.shape == linear.weight.shape
            weight = source.weight if buggy and fits else source.weight.T
            linear.load_state_dict({"weight": weight, "bias": source.bias})
            setattr(parent, name, linear)


def gate_and_up_swapped(model, buggy):
    if buggy:
        for mlp in modules(model, "mlp"):
            mlp.gate_proj.weight, mlp.up_proj.weight = mlp.up_proj.weight, mlp.gate_proj.weight


def head_tied_to_embeddings(model, buggy):
    if buggy:
        model.lm_head.weight = model.shared.weight


def positions_ignore_the_cache(model, buggy):
    inner = model.transformer.forward

    def forward(input_ids, *, cache=None, position_ids=None, **options):
        start = 0 if buggy or cache is None else cache.get_seq_length()
        position_ids = torch.arange(start, start + input_ids.shape[1])[None]
        return inner(input_ids, cache=cache, position_ids=position_ids, **options)

    model.transformer.forward = forward


def bias_ignores_the_cache(model, buggy):
    attention = model.decoder.block[0].layer[0].SelfAttention

    def compute_bias(query_length, key_length, device=None, past_seen_tokens=0):
        start = 0 if buggy else key_length - query_length
        return T5Attention.compute_bias(attention, query_length, key_length, device, start)

    attention.compute_bias = compute_bias


class FusedRMSNorm(torch.autograd.Function):
    """RMSNorm before its weight. The buggy backward treats the root mean square as a constant."""

    @staticmethod
    def forward(context, states, eps, buggy):
        inverse = torch.rsqrt(states.float().square().mean(-1, keepdim=True) + eps)
        context.save_for_backward(states, inverse)
        context.buggy = buggy
        return (states * inverse).to(states.dtype)

    @staticmethod
    def backward(context, gradient):
        states, inverse = context.saved_tensors
        normed, gradient = states * inverse, gradient.float()
        if not context.buggy:
            gradient = gradient - normed * (gradient * normed).mean(-1, keepdim=True)
        return (gradient * inverse).to(states.dtype), None, None


def fused_rms_norm(model, buggy):
    def forward(self, states):
        return self.weight * FusedRMSNorm.apply(states, self.variance_epsilon, buggy)

    replace_forward(model, LLAMA_NORMS, forward)


class FusedGELU(torch.autograd.Function):
    """GELU. The buggy backward takes the derivative at the output instead of the input."""

    @staticmethod
    def forward(context, states, buggy):
        output = functional.gelu(states)
        context.save_for_backward(output if buggy else states)
        return output

    @staticmethod
    def backward(context, gradient):
        states = context.saved_tensors[0].float()
        cumulative = (1 + torch.erf(states / math.sqrt(2))) / 2
        density = torch.exp(-states.square() / 2) / math.sqrt(2 * math.pi)
        return (gradient * (cumulative + states * density)).to(gradient.dtype), None


def fused_gelu(model, buggy):
    replace_forward(model, "intermediate_act_fn", lambda _, states: FusedGELU.apply(states, buggy))


def port_bug(title, name, blame, edit, work=forward_pass):
    def original():
        return work(copy.deepcopy(pretrained(name, "eager")), name, False)

    def port(dtype, buggy):
        model = copy.deepcopy(pretrained(name, "sdpa"))
        edit(model, buggy)
        for parameter in model.parameters():
            parameter.data = parameter.data.to(dtype)
        return work(model, name, buggy)

    return PortBug(name=title, blame=blame, original=original, port=port)


def attention_bug(title, name, blame, slip, work=forward_pass):
    """A bug in the attention modules that `blame` matches, which the port rewrites."""
    function = {
        BERT: bert_attention,
        GPT2: gpt2_attention,
        LLAMA: llama_attention,
        T5: t5_attention,
    }[name]
    return port_bug(title, name, blame, attention_with(function, blame, slip), work)


def loop_bug(title, name, learning, loop):
    return port_bug(title, name, rf"(?:{learning})(\.grad)?", unchanged, training(learning, loop))


BUGS = [
    # RoPE conventions
    attention_bug("llama: RoPE pairs neighbouring channels", LLAMA, LLAMA_ATTENTION, "interleaved"),
    port_bug("llama: RoPE base left at 10000", LLAMA, "rotary_emb", default_rope_base),
    port_bug("llama: RoPE tables interleaved", LLAMA, "rotary_emb", interleaved_rope_tables),
    # Masks
    attention_bug("bert: mask of ones and zeros is added", BERT, BERT_ATTENTION, "float mask"),
    attention_bug("t5: cross-attention sees the padding", T5, "EncDecAttention", "no mask"),
    attention_bug(
        "gpt2: is_causal while decoding", GPT2, GPT2_ATTENTION, "always causal", decoding
    ),
    # Scales
    attention_bug("t5: attention has the default scale", T5, T5_ATTENTION, "default scale"),
    attention_bug("bert: scores scaled by the model's width", BERT, BERT_ATTENTION, "model width"),
    attention_bug("gpt2: scores scaled twice", GPT2, GPT2_ATTENTION, "scaled twice"),
    # Eps
    port_bug("llama: RMSNorm eps left at 1e-6", LLAMA, LLAMA_NORMS, default_rms_norm_eps),
    port_bug("bert: LayerNorm eps left at 1e-5", BERT, "LayerNorm", default_layer_norm_eps),
    port_bug("gpt2: eps added outside the root", GPT2, "ln_[12f]", eps_outside_the_root),
    # Weights
    port_bug(
        "gpt2: square weight not transposed", GPT2, r"attn\.c_proj", square_weight_not_transposed
    ),
    port_bug("llama: gate and up weights swapped", LLAMA, "gate_proj|up_proj", gate_and_up_swapped),
    port_bug("t5: head tied to the embeddings", T5, "lm_head", head_tied_to_embeddings),
    # Caches
    attention_bug(
        "llama: keys cached before RoPE", LLAMA, LLAMA_ATTENTION, "unrotated cache", decoding
    ),
    port_bug(
        "gpt2: positions ignore the cache",
        GPT2,
        "transformer",
        positions_ignore_the_cache,
        decoding,
    ),
    port_bug(
        "t5: position bias ignores the cache",
        T5,
        r"decoder\.block\.0\.layer\.0\.SelfAttention",
        bias_ignores_the_cache,
        decoding,
    ),
    # The training loop
    loop_bug(
        "gpt2: no zero_grad",
        GPT2,
        r"h\.1\.(attn\.c_proj|ln_2)\.(weight|bias)",
        loop_without_zero_grad,
    ),
    loop_bug(
        "bert: Adam in place of AdamW",
        BERT,
        r"layer\.1\.attention\.(self\.value|output\.dense)\.weight",
        loop_with_coupled_decay,
    ),
    loop_bug(
        "t5: gradients clipped before backward",
        T5,
        r"decoder\.block\.1\.layer\.1\.EncDecAttention\.[qv]\.weight",
        loop_that_clips_too_early,
    ),
    # Backward
    port_bug(
        "llama: RMSNorm backward drops a term",
        LLAMA,
        LLAMA_NORMS,
        fused_rms_norm,
        training(r"layers\.1\.self_attn\.[qv]_proj\.weight", plain_loop),
    ),
    port_bug(
        "bert: GELU backward uses the output",
        BERT,
        "intermediate_act_fn",
        fused_gelu,
        training(r"layer\.1\.intermediate\.dense\.(weight|bias)", plain_loop),
    ),
    attention_bug(
        "t5: attention gives its bias no gradient",
        T5,
        r"decoder\.block\.\d+\.layer\.0\.SelfAttention",
        "constant bias",
        training(
            r"decoder\.block\.0\..*SelfAttention\.(q|relative_attention_bias)\.weight", plain_loop
        ),
    ),
]
