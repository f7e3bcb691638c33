"""PyTorch twins of four examples, tuned: channels last, fused Adam, and no work that a step can do without."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional


class Twin(nn.Module):
    """Its children are the example's models, under the same names and with their tensors in the same order."""

    def step(self, *batch: Tensor) -> float:
        self.optimizer.zero_grad()
        loss = self.loss(*batch)
        loss.backward()
        self.optimizer.step()
        return loss.item()


def channels_last(images: Tensor) -> Tensor:
    return images.contiguous(memory_format=torch.channels_last if images.ndim == 4 else torch.channels_last_3d)


class ToMaps(nn.Unflatten):
    def forward(self, x: Tensor) -> Tensor:
        return channels_last(super().forward(x))


def normalised(layer: nn.Module, activation: Callable[..., nn.Module] = nn.ReLU) -> list[nn.Module]:
    norm = nn.BatchNorm3d if isinstance(layer, nn.Conv3d) else nn.BatchNorm2d
    return [layer, norm(layer.out_channels), activation(inplace=True)]


def leaky(inplace: bool) -> nn.Module:
    return nn.LeakyReLU(0.2, inplace)


class Vae(Twin):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Sequential(
            *normalised(nn.Conv2d(1, 16, 4, 2, 1)),
            *normalised(nn.Conv2d(16, 32, 4, 2, 1)),
            nn.Flatten(),
            nn.Linear(32 * 49, 32),
        )
        self.decoder = nn.Sequential(
            nn.Linear(16, 32 * 49),
            nn.ReLU(inplace=True),
            ToMaps(1, (32, 7, 7)),
            *normalised(nn.ConvTranspose2d(32, 16, 4, 2, 1)),
            nn.ConvTranspose2d(16, 1, 4, 2, 1),
        )
        self.to(memory_format=torch.channels_last)
        self.optimizer = torch.optim.Adam(self.parameters(), 2e-3, fused=True)

    def loss(self, images: Tensor, noise: Tensor | None = None) -> Tensor:
        mean, log_variance = self.encoder(channels_last(images)).chunk(2, 1)
        code = mean + (log_variance / 2).exp() * (torch.randn_like(mean) if noise is None else noise)
        error = functional.binary_cross_entropy_with_logits(self.decoder(code), images) * 28 * 28
        return error + (mean**2 + log_variance.exp() - 1 - log_variance).sum(1).mean() / 2


class Dcgan(Twin):
    def __init__(self) -> None:
        super().__init__()
        self.generator = nn.Sequential(
            nn.Linear(64, 64 * 49, bias=False),
            ToMaps(1, (64, 7, 7)),
            nn.BatchNorm2d(64),
            nn.ReLU(inplace=True),
            *normalised(nn.ConvTranspose2d(64, 32, 4, 2, 1, bias=False)),
            nn.ConvTranspose2d(32, 1, 4, 2, 1),
            nn.Sigmoid(),
        )
        self.critic = nn.Sequential(
            nn.Conv2d(1, 16, 4, 2, 1),
            leaky(inplace=True),
            *normalised(nn.Conv2d(16, 32, 4, 2, 1, bias=False), leaky),
            nn.Flatten(),
            nn.Linear(32 * 49, 1),
        )
        self.to(memory_format=torch.channels_last)
        self.judge = torch.optim.Adam(self.critic.parameters(), 5e-4, (0.5, 0.999), fused=True)
        self.forger = torch.optim.Adam(self.generator.parameters(), 1e-3, (0.5, 0.999), fused=True)

    def step(self, images: Tensor, noise: Tensor) -> float:
        """The generator runs forward once, where tipe's two objectives each run it."""
        fakes = self.generator(noise)
        self.judge.zero_grad()
        real_loss = functional.softplus(-self.critic(channels_last(images))).mean()
        critic_loss = real_loss + functional.softplus(self.critic(fakes.detach())).mean()
        critic_loss.backward()
        self.judge.step()

        self.hold_critic(True)
        self.forger.zero_grad()
        generator_loss = functional.softplus(-self.critic(fakes)).mean()
        generator_loss.backward()
        self.forger.step()
        self.hold_critic(False)
        return critic_loss.item() + generator_loss.item()

    def hold_critic(self, is_held: bool) -> None:
        self.critic.requires_grad_(not is_held)
        self.critic[3].momentum = 0 if is_held else 0.1


class Simclr(Twin):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Sequential(
            *normalised(nn.Conv2d(1, 16, 3, padding=1, bias=False)),
            nn.MaxPool2d(2),
            *normalised(nn.Conv2d(16, 32, 3, padding=1, bias=False)),
            nn.MaxPool2d(2),
            *normalised(nn.Conv2d(32, 64, 3, bias=False)),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
        )
        self.projector = nn.Sequential(nn.Linear(64, 64), nn.ReLU(inplace=True), nn.Linear(64, 32))
        self.to(memory_format=torch.channels_last)
        self.optimizer = torch.optim.Adam(self.parameters(), 3e-3, fused=True)

    def loss(self, *views: Tensor) -> Tensor:
        codes = functional.normalize(torch.cat([self.projector(self.encoder(channels_last(x))) for x in views]))
        similarities = (codes @ codes.T / 0.3).fill_diagonal_(-torch.inf)
        return functional.cross_entropy(similarities, torch.arange(len(codes)).roll(len(codes) // 2))


class Volumes(Twin):
    def __init__(self) -> None:
        super().__init__()
        self.model = nn.Sequential(
            *normalised(nn.Conv3d(1, 8, 3, padding=1, bias=False)),
            nn.MaxPool3d(2),
            *normalised(nn.Conv3d(8, 16, 3, padding=1, bias=False)),
            nn.MaxPool3d(2),
            *normalised(nn.Conv3d(16, 32, 3, padding=1, bias=False)),
            nn.AdaptiveAvgPool3d(1),
            nn.Flatten(),
            nn.Linear(32, 4),
        )
        self.to(memory_format=torch.channels_last_3d)
        self.optimizer = torch.optim.Adam(self.parameters(), 5e-3, fused=True)

    def loss(self, volumes: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(self.model(channels_last(volumes)), labels)


TWINS = {"vae": Vae, "dcgan": Dcgan, "simclr": Simclr, "volumes_3d": Volumes}
