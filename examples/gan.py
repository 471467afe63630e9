"""Train a GAN with spectral norm to draw the digit that it is asked for, in 8 by 8 pixels.

It reads `optdigits.tra` of the UCI Machine Learning Repository (E. Alpaydin and C. Kaynak, 1998,
CC BY 4.0), and writes `samples.png` in the run's folder, with a row for each digit. Kill it at any
time and start it again, on any number of ranks: it ends on the same digest and the same picture.

python examples/gan.py optdigits.tra
samerun launch -n 2 examples/gan.py optdigits.tra
"""

import argparse
from pathlib import Path

import torch
from PIL import Image
from torch import nn
from torch.nn import functional
from torch.nn.utils.parametrizations import spectral_norm

import samerun as sr
from samerun.torch import Run, init

PIXELS, DIGITS, NOISE, WIDTH = 64, 10, 16, 128


def decode(row):
    """A row has 64 pixels from 0 to 16, and then the digit."""
    *pixels, digit = row.values()
    return torch.tensor(pixels) / 8 - 1, digit


class Generator(nn.Module):
    def __init__(self):
        super().__init__()
        self.digit = nn.Embedding(DIGITS, NOISE)
        self.layers = nn.Sequential(
            nn.Linear(2 * NOISE, WIDTH),
            nn.ReLU(),
            nn.Linear(WIDTH, WIDTH),
            nn.ReLU(),
            nn.Linear(WIDTH, PIXELS),
            nn.Tanh(),
        )

    def forward(self, digits):
        noise = torch.randn(len(digits), NOISE, device=digits.device)
        return self.layers(torch.cat([noise, self.digit(digits)], 1))


class Discriminator(nn.Module):
    """Has a score for each digit, and returns that of the digit that an image claims to be."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            spectral_norm(nn.Linear(PIXELS, WIDTH)),
            nn.LeakyReLU(0.2),
            spectral_norm(nn.Linear(WIDTH, WIDTH)),
            nn.LeakyReLU(0.2),
            spectral_norm(nn.Linear(WIDTH, DIGITS)),
        )

    def forward(self, images, digits):
        return self.layers(images).gather(1, digits[:, None])


@torch.no_grad()
def draw(generator, columns=16, zoom=5):
    """Return a picture with a row of samples for each digit."""
    sr.seed_all(0)  # A finished run that starts again draws the same ones.
    digits = torch.arange(DIGITS, device=generator.digit.weight.device).repeat_interleave(columns)
    tiles = functional.pad(generator(digits).view(DIGITS, columns, 8, 8), (1, 1, 1, 1), value=-1)
    grid = tiles.transpose(1, 2).reshape(DIGITS * 10, columns * 10)
    picture = Image.fromarray(((1 - grid) * 127.5).byte().cpu().numpy())
    return picture.resize((zoom * picture.width, zoom * picture.height), Image.Resampling.NEAREST)


parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("digits", help="CSV with 64 pixels and a digit on each line")
parser.add_argument("--folder", type=Path, default="runs/gan")
parser.add_argument("--steps", type=int, default=3000)
parser.add_argument("--checkpoint-every", type=int, default=500)
args = parser.parse_args()

device = init()
sr.seed_all(0)
generator, discriminator = Generator().to(device), Discriminator().to(device)
g_optimizer = torch.optim.Adam(generator.parameters(), lr=1e-3, betas=(0.5, 0.999))
d_optimizer = torch.optim.Adam(discriminator.parameters(), lr=2e-3, betas=(0.5, 0.999))
data = sr.read(args.digits, format="csv").map(decode)
loader = sr.Loader(data, global_batch_size=128, micro_batch_size=64, shuffle=True, output="torch")


def discriminator_loss(batch):
    images, digits = batch
    real, fake = discriminator(images, digits), discriminator(generator(digits).detach(), digits)
    loss = functional.softplus(-real).sum() + functional.softplus(fake).sum()
    return loss, len(digits), {"real": real.sum(), "fake": fake.sum()}


def generator_loss(batch):
    _, digits = batch
    return functional.softplus(-discriminator(generator(digits), digits)).mean()


run = Run(
    args.folder,
    model=nn.ModuleDict({"generator": generator, "discriminator": discriminator}),
    optimizer=g_optimizer,
    loader=loader,
    extras={"d_optimizer": d_optimizer},
    checkpoint_every=args.checkpoint_every,
)
for step in run.steps(until=args.steps):
    run.backward(step, discriminator_loss, optimizer=d_optimizer)
    d_optimizer.step()
    d_optimizer.zero_grad()
    run.log({f"{name}_score": total / step.size for name, total in run.sums.items()})

    # Another phase has other seeds, so the generator draws new noise.
    loss = run.backward(step, generator_loss, optimizer=g_optimizer, phase=1)
    g_optimizer.step()
    g_optimizer.zero_grad()
    run.log({"generator_loss": loss})

run.export(module=generator)
if loader.world.rank == 0:
    draw(generator).save(args.folder / "samples.png")
    print(f"digest {run.digest()}")
