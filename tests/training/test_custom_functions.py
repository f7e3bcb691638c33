"""What people replace when they outgrow the defaults: the loss, the labels, the rate, the augmentation, the plots."""

from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure

import tipe
from tests.helpers.common import assert_close, batch, small_cnn, weights_of
from tipe import nn
from tipe.errors import ArgumentError, DataError, DivergedError, ShapeError


def huber(output, target):
    error = abs(output - target)
    inner = error.minimum(1)
    return inner**2 / 2 + (error - inner)


def focal(output, target):
    logs = nn.LogSoftmax()(output)
    return -(target * (1 - logs.exp()) ** 2 * logs).sum()


def huber_reference(z, target):
    return np.where(abs(z - target) < 1, (z - target) ** 2 / 2, abs(z - target) - 0.5).mean()


def focal_reference(z, labels):
    right = (np.exp(z) / np.exp(z).sum(1, keepdims=True))[np.arange(len(z)), labels]
    return -np.mean((1 - right) ** 2 * np.log(right))


def soft_reference(z, targets, weights=1, smoothing=0.1):
    logs = z - np.log(np.exp(z).sum(1, keepdims=True))
    each = -(((1 - smoothing) * targets + smoothing / z.shape[1]) * logs).sum(1)
    return np.average(each, weights=targets @ (np.ones(z.shape[1]) * weights))


@pytest.mark.parametrize(
    ("loss", "reference", "labels"),
    [
        (huber, huber_reference, lambda random: random.normal(size=(21, 4))),
        (focal, focal_reference, lambda random: random.integers(0, 4, 21)),
        (tipe.CrossEntropy(0.1), soft_reference, lambda random: random.dirichlet(np.ones(4), 21)),
        (
            tipe.CrossEntropy(0.1, (1, 2, 9, 0.5), weigh="samples"),
            lambda z, targets: soft_reference(z, targets, [1, 2, 9, 0.5]),
            lambda random: random.dirichlet(np.ones(4), 21),
        ),
    ],
)
def test_own_losses_and_soft_labels(loss, reference, labels, isa):
    random = np.random.default_rng(0)
    z, labels, model = random.normal(size=(21, 4)), labels(random), tipe.Model([nn.Bias()], (4,))
    slopes = [(reference(z + h, labels) - reference(z - h, labels)) / 2e-5 for h in 1e-5 * np.eye(4)]
    assert_close(tipe.Trainer(model, loss=loss).gradients(z, labels)["bias1.bias"], np.array(slopes), 1e-4)
    assert model.evaluate((z, labels), loss=loss).loss == pytest.approx(reference(z, labels), 1e-5)


def test_what_is_no_loss_or_no_soft_label_is_named():
    model = tipe.Model([nn.Dense(3)], (2,))
    for loss, complaint in [
        (lambda output: output, "two Symbols"),
        (lambda output, target: 3.0, "must give a Symbol"),
        (lambda output, target: target, "does not depend on the output"),
        (lambda output, target: nn.Dense(1)(output), "weights of its own"),
    ]:
        with pytest.raises(ArgumentError, match=complaint):
            tipe.Trainer(model, loss=loss)
    with pytest.raises(DataError, match=r"sample 1 .* sum to 1"):
        tipe.Trainer(model).step(np.ones((2, 2)), [[0.5, 0.5, 0], [1, 1, 0]])


def mixup(images, targets, random):
    share = random.beta(0.4, 0.4)
    return share * images + (1 - share) * images[::-1], share * targets + (1 - share) * targets[::-1]


def test_a_run_with_its_own_loss_augmentation_and_rates_resumes_exactly():
    def fit(trainer, stop=None):
        def on_step(step):
            trainer.lr *= 0.9
            if step["step"] == stop:
                trainer.stop()

        return trainer.fit(batch(trainer.model, 40), 2, 16, on_step=on_step, checkpoint="run.tipe", progress=False)

    whole, first, plain = (tipe.Trainer(small_cnn(), loss=focal, augment=own) for own in (mixup, mixup, None))
    assert fit(whole)[-1]["lr"] == pytest.approx(1e-3 * 0.9**5)
    fit(plain)
    fit(first, stop=2)
    with pytest.raises(ArgumentError, match="'mixup'; give it as augment="):
        tipe.Trainer.resume("run.tipe")
    fit(resumed := tipe.Trainer.resume("run.tipe", augment=mixup))
    assert weights_of(resumed.model) == weights_of(whole.model) != weights_of(plain.model)
    with pytest.raises(ShapeError, match="must keep the shapes"):
        tipe.Trainer(small_cnn(), augment=lambda x, y, _: (x[1:], y)).step(*batch(whole.model, 3))


def test_the_rate_can_be_set_between_steps():
    model = tipe.Model([nn.Dense(2)], (3,))
    trainer, data = tipe.Trainer(model, tipe.SGD(1)), batch(model, 5)
    trainer.lr = 0.25
    expected = model.parameters()["dense1.weight"] - 0.25 * trainer.gradients(*data)["dense1.weight"]
    trainer.step(*data)
    assert_close(model.parameters()["dense1.weight"], expected, 1e-6)


@pytest.mark.parametrize("ending", [[], nn.Flatten(), nn.Reshape((9, 11))], ids=["picture", "flat", "plane"])
def test_a_target_of_the_images_size_moves_with_it(ending):
    """The model is the identity, so the loss is zero only if both are moved alike."""
    model, images = tipe.Model([nn.Scale(), ending], (1, 9, 11)), np.random.default_rng(0).random((20, 1, 9, 11))
    augment, targets = tipe.Augment(2, True, 30, 0.2), images.reshape(20, *model.output_shape)
    model.task = "regress"
    assert tipe.Trainer(model, augment=augment).step(images, targets) == 0


def test_masks_are_not_blended_and_other_targets_are_warned_of():
    model, masks = tipe.Model([nn.Scale(value=0)], (1, 9, 9)), np.random.default_rng(0).integers(0, 2, (20, 1, 9, 9))
    model.task = "multilabel"
    trainer = tipe.Trainer(model, loss=lambda y, t: y + t * (1 - t), augment=tipe.Augment(rotate=30))
    assert trainer.step(masks.astype(float), masks) == 0
    with pytest.warns(UserWarning, match="not their targets"):
        tipe.Trainer(tipe.Model([nn.Conv2d(1, 3)], (1, 9, 9)), augment=tipe.Augment(1))


def test_a_photo_gets_no_black_corners_and_a_digit_stays_on_black(digits):
    augment, images = tipe.Augment(5, rotate=45, scale=0.3), digits.train.images[:200]
    assert augment(np.random.default_rng(0).uniform(0.5, 1, (50, 3, 12, 12))).min() >= 0.5
    assert np.array_equal(augment(images), tipe.Augment(5, rotate=45, scale=0.3, fill="zero")(images))


def test_plots_return_their_figures(digits):
    model, data = small_cnn(), digits.test.subset(slice(40))
    history, result = tipe.Trainer(model).fit(data, progress=False), model.evaluate(data)
    plots = tipe.plots
    figures = [plots.curves(history), plots.confusion(result), plots.mistakes(result, data), plots.filters(model)]
    assert all(isinstance(figure, Figure) for figure in [*figures, plots.preview(data)])
    assert figures[0]._repr_png_().startswith(b"\x89PNG") and not list(Path().iterdir())


@pytest.mark.parametrize("norm", [True, False])
def test_a_huge_pixel_stops_the_step_and_changes_nothing(norm):
    trainer = tipe.Trainer(model := small_cnn(norm=norm))
    (images, labels), before = batch(model, 8), weights_of(model)
    images[3, 0, 14, 14] = 1e20 if norm else 1e25
    with pytest.raises(DivergedError, match="NaN or infinite at step 1"):
        trainer.step(images, labels)
    assert weights_of(model) == before
    model.parameters()["conv1.bias"][0] = np.nan
    for save in (trainer.save, lambda path: tipe.save(model, path)):
        with pytest.raises(DivergedError, match="is not written"):
            save("model.tipe")


def test_batchnorm_on_one_value_a_channel_is_warned_of():
    model = tipe.Model([nn.Dense(3), nn.BatchNorm(), nn.Dense(2)], (3,))
    for train in (lambda t: t.fit(batch(model, 5), 1, 1, progress=False), lambda t: t.step(*batch(model, 1))):
        with pytest.warns(UserWarning, match="'bn1' gets one value for each channel"):
            train(tipe.Trainer(model))
