"""Small models with the operators of large ones."""

import torch
from torch import nn
from torch.nn import functional

import adump

torch.set_num_threads(1)  # these tensors are tiny, and idle OpenMP threads spin


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.up = nn.Linear(width, 4 * width)
        self.act = nn.GELU("tanh")
        self.down = nn.Linear(4 * width, width)

    def forward(self, x):
        heads = self.qkv(self.norm(x)).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + attended.transpose(1, 2).flatten(2)
        return x + self.down(self.act(self.up(x)))


class Language(nn.Module):
    def __init__(self, width=64, words=100):
        super().__init__()
        self.embed = nn.Embedding(words, width)
        self.drop = nn.Dropout(0.1)
        self.blocks = nn.Sequential(Block(width), Block(width))
        self.head = nn.Linear(width, words, bias=False)

    def forward(self, ids):
        return self.head(self.blocks(self.drop(self.embed(ids)))).flatten(0, 1)


class Residual(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, width, 5, 2, 2),
            nn.BatchNorm2d(width),
            nn.ReLU(True),
            nn.MaxPool2d(3, 2, 1),
        )
        self.branch = nn.Sequential(nn.Conv2d(width, width, 3, 1, 1), nn.BatchNorm2d(width))
        self.head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 10))

    def forward(self, images):
        x = self.stem(images)
        out = self.branch(x)
        out += x
        return self.head(out.relu())


class Cache:
    def __init__(self):
        self.layers = []


class Generator(nn.Module):
    """Predicts the next token from the sum of the embeddings so far."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.encoder = nn.Sequential(nn.Linear(1, 8))
        self.embed = nn.Embedding(50, 8)
        self.head = nn.Linear(8, 50, bias=False)

    def forward(self, ids, cache=None):
        seen = self.embed(ids)
        if cache is not None:
            seen = torch.cat([*cache.layers, seen], 1)
            cache.layers = [seen]
        return self.head(seen.sum(1))

    @torch.no_grad()
    def loop(self, ids, count, cached=True):
        cache, new = Cache(), ids
        for _ in range(count):
            new = (self(new, cache=cache) if cached else self(ids)).argmax(-1, keepdim=True)
            ids = torch.cat([ids, new], 1)
        return ids

    @torch.no_grad()
    def generate(self, ids, count, cached=True):
        self.encoder(ids[..., None].float())
        return self.loop(ids, count, cached)


def language(dtype=torch.float32):
    """A model, its input and its labels; always the same."""
    torch.manual_seed(0)
    return Language().to(dtype), torch.randint(100, (2, 16)), torch.randint(100, (32,))


def residual(dtype=torch.float32):
    torch.manual_seed(0)
    return Residual().to(dtype), torch.randn(4, 3, 32, 32).to(dtype), torch.randint(10, (4,))


def train_step(model, inputs, labels, **options):
    optimizer = torch.optim.AdamW(model.parameters(), **options)
    loss = functional.cross_entropy(model(inputs), labels)
    loss.backward()
    optimizer.step()
    return loss


def captured(function, path="run.h5", torch=True, **settings):
    """Capture a call. Its dump is returned open."""
    with adump.capture(path, torch=torch, overwrite=True, **settings):
        function()
    return adump.open(path)


def only(dump, op_type):
    (op,) = (op for op in dump.ops if op.type == op_type)
    return op
