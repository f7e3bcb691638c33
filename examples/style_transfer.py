"""Style transfer: what is trained is an image, and the network stays fixed.

It repaints a photo in the texture of a pattern, and writes the three side by side to style_transfer.png. A network with
random weights is enough for a simple texture. For a painting's, use `tipe.zoo.pretrained` and some of its layers.
"""

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.cbook import get_sample_data

import tipe
from tipe import nn

SIDE = 128
STYLE_WEIGHT = 30
ROUGHNESS_WEIGHT = 1

network = tipe.Model(
    [
        nn.Normalize(0.5, 0.25),
        [nn.Conv2d(32, 3, padding=1), nn.ReLU(name="fine"), nn.MaxPool2d(2)],
        [nn.Conv2d(32, 3, padding=1), nn.ReLU(name="middle"), nn.MaxPool2d(2)],
        [nn.Conv2d(64, 3, padding=1), nn.ReLU(name="coarse")],
    ],
    input_shape=(3, SIDE, SIDE),
)
features = network.with_outputs("fine", "middle", "coarse")


def gram(maps: nn.Symbol) -> nn.Symbol:
    """Return the mean product of each pair of channels, which describes a texture and not where things are."""
    rows = maps.reshape(maps.shape[0], -1)
    return rows @ rows.transpose(1, 2) / rows.shape[1]


def waves() -> np.ndarray:
    """Return a batch of one image, with wavy stripes of blue and gold."""
    y, x = np.mgrid[:SIDE, :SIDE]
    stripes = np.sin((y + 5 * np.sin(x / 6)) / 1.5) / 2 + 0.5
    return (np.multiply.outer([0.9, 0.6, -0.3], stripes) + np.reshape([0.1, 0.2, 0.5], (3, 1, 1)))[None]


def main(steps: int = 300) -> None:
    photo = tipe.data.prepare(network, get_sample_data("grace_hopper.jpg", asfileobj=False)) / 255
    pattern = waves()
    canvas = nn.parameter(photo[0])

    def objective(content: nn.Symbol, style: nn.Symbol) -> dict[str, nn.Symbol]:
        maps = features(canvas)
        content_loss = tipe.MeanSquaredError()(maps[-1], features(content)[-1])
        pairs = zip(maps, features(style), strict=True)
        style_loss = sum(tipe.MeanSquaredError()(gram(ours), gram(theirs)) for ours, theirs in pairs)
        roughness = abs(canvas[..., 1:] - canvas[..., :-1]).mean() + abs(canvas[:, :, 1:] - canvas[:, :, :-1]).mean()
        total = content_loss + STYLE_WEIGHT * style_loss + ROUGHNESS_WEIGHT * roughness
        return {"loss": total, "content": content_loss, "style": style_loss}

    trainer = tipe.Trainer(canvas, tipe.Adam(0.02), objective=objective)
    for step in range(steps):
        trainer.step(photo, pattern)
        if step % 50 == 0 or step == steps - 1:
            print(f"step {step}: content {trainer.metrics['content']:.3f}, style {trainer.metrics['style']:.3f}")
    panels = np.concatenate([photo[0], pattern[0], canvas.value.clip(0, 1)], axis=2)
    plt.imsave("style_transfer.png", panels.transpose(1, 2, 0))


if __name__ == "__main__":
    main()
