"""A tiny decoder whose attention is eager or fused, to compare as two programs."""

import torch
from torch import nn
from torch.nn import functional

torch.set_num_threads(1)

WIDTH, HEADS, WORDS = 32, 2, 50
IDS = torch.arange(3, 19).view(2, 8) * 7 % WORDS


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.rand(WIDTH) + 0.5), 1e-6

    def forward(self, x):
        wide = x.float()
        wide = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + self.eps)
        return self.weight * wide.to(x.dtype)


class Attention(nn.Module):
    def __init__(self, fused):
        super().__init__()
        self.q, self.k, self.v, self.o = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))
        self.fused, self.causal, self.scale = fused, True, (WIDTH // HEADS) ** -0.5

    def forward(self, x):
        q, k, v = (
            f(x).unflatten(-1, (HEADS, -1)).transpose(1, 2) for f in (self.q, self.k, self.v)
        )
        if self.fused:
            mixed = functional.scaled_dot_product_attention(
                q, k, v, is_causal=self.causal, scale=self.scale
            )
        else:
            later = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1)
            mixed = (q @ k.mT * self.scale).masked_fill(later, -torch.inf).softmax(-1) @ v
        return self.o(mixed.transpose(1, 2).flatten(2))


class Layer(nn.Module):
    def __init__(self, fused):
        super().__init__()
        self.norm, self.attention = Norm(), Attention(fused)
        self.up, self.act = nn.Linear(WIDTH, 2 * WIDTH), nn.SiLU()
        self.down = nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        x = x + self.attention(self.norm(x))
        return x + self.down(self.act(self.up(x)))


class Decoder(nn.Module):
    def __init__(self, fused=False):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(WORDS, WIDTH)
        self.layers = nn.Sequential(Layer(fused), Layer(fused))
        self.head = nn.Linear(WIDTH, WORDS, bias=False)

    def forward(self, ids):
        return self.head(self.layers(self.embed(ids)))
