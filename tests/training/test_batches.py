"""`fit` and `evaluate` on several inputs and outputs, on targets of any shape, and on any source of batches."""

import weakref

import numpy as np
import pytest

import tipe
from tests.helpers.common import assert_close, batch, run_onnx, small_cnn, weights_of
from tipe import nn
from tipe.errors import ArgumentError, DataError

RANDOM = np.random.default_rng(0)


def two_heads(image, table):
    hidden = nn.Tanh()(nn.Dense(16)(nn.concat([nn.Flatten()(image), table])))
    return nn.Softmax(name="kind")(nn.Dense(3)(hidden)), nn.Dense(2, name="place")(hidden)


def test_several_inputs_and_outputs_in_fit_evaluate_checkpoints_and_onnx():
    images, table = RANDOM.integers(256, size=(200, 1, 3, 3), dtype=np.uint8), RANDOM.normal(size=(200, 3))
    kinds, places = table.argmax(1), images[:, 0, 0, :2] / 255
    data = ([images, table], [kinds, places])
    whole, first = (
        tipe.Trainer(
            tipe.Model(two_heads, [(1, 3, 3), (3,)]), tipe.Adam(0.02), loss=[None, tipe.L1()], loss_weights=[1, 3]
        )
        for _ in range(2)
    )
    history = whole.fit(data, 20, 32, validation=data, progress=False)
    probabilities, found = whole.model.predict(images, table)
    accuracy, error = np.mean(probabilities.argmax(1) == kinds), np.abs(found - places).mean()
    assert accuracy > 0.9 and error < 0.1
    kind, place = whole.model.evaluate(data)
    assert (kind.accuracy, place.mae) == pytest.approx((accuracy, error), 1e-5)
    assert (history[-1]["val_kind.accuracy"], history[-1]["val_place.mae"]) == pytest.approx((accuracy, error), 1e-5)
    assert history[-1]["val_loss"] == pytest.approx(3 * error - np.log(probabilities[range(200), kinds]).mean(), 1e-4)

    stop = lambda row: row["step"] == 10 and first.stop()  # noqa: E731
    first.fit(data, 20, 32, validation=data, checkpoint="run.tipe", on_step=stop, progress=False)
    resumed = tipe.Trainer.resume("run.tipe")
    resumed.fit(data, validation=data, progress=False)
    assert weights_of(resumed.model) == weights_of(whole.model)
    tipe.save(resumed.model, "model.onnx")
    assert_close(run_onnx("model.onnx", np.float32(images / 255), np.float32(table))[1], found, 1e-5)
    with pytest.raises(DataError, match="output 1"):
        whole.step([images, table], [kinds + 1, places])


def test_a_target_of_another_shape_than_the_output():
    def weighted(output, target):
        return (output - target[:, 0]) ** 2 * target[:, 1]

    model = tipe.Model([nn.Bias()], (3,))
    x, targets = np.zeros((40, 3)), RANDOM.random((40, 2, 3))
    tipe.Trainer(model, tipe.SGD(1), loss=weighted).fit((x, targets), 60, progress=False)
    best = np.average(targets[:, 0], 0, targets[:, 1])
    assert_close(model.predict(x[:1])[0], best, 1e-4)
    expected = ((best - targets[:, 0]) ** 2 * targets[:, 1]).mean()
    assert model.evaluate((x, targets), loss=weighted).loss == pytest.approx(expected, 1e-4)


def test_a_stream_is_read_in_flat_memory_and_resumes_exactly():
    alive = []

    def batches(epoch):
        for number in range(6):
            images, labels = batch(small_cnn(), 5 + number, 10 * epoch + number)
            alive.append(weakref.ref(images))
            assert sum(reference() is not None for reference in alive) <= 4
            yield images, labels

    by_hand = tipe.Trainer(small_cnn())
    for images, labels in (pair for epoch in (1, 2) for pair in batches(epoch)):
        by_hand.step(images, labels)
    first = tipe.Trainer(small_cnn())
    first.fit(batches, 2, checkpoint="run.tipe", on_step=lambda row: row["step"] == 8 and first.stop(), progress=False)
    resumed = tipe.Trainer.resume("run.tipe")
    assert resumed.steps == 8 and len(resumed.fit(batches, progress=False)) == 2
    assert weights_of(resumed.model) == weights_of(by_hand.model)


def test_streams_that_cannot_serve_say_why():
    pairs = [batch(small_cnn(), 4, seed) for seed in range(3)]
    assert len(tipe.Trainer(small_cnn()).fit(pairs, 2, progress=False)) == 2
    with pytest.raises(DataError, match="used up"):
        tipe.Trainer(small_cnn()).fit(iter(pairs), 2, progress=False)
    with pytest.raises(ArgumentError, match="no batch_size"):
        tipe.Trainer(small_cnn()).fit(pairs, 1, 8)
    with pytest.raises(ArgumentError, match="total_steps"):
        tipe.Trainer(small_cnn(), schedule=tipe.Schedule("cosine")).fit(lambda: iter(pairs))


def test_a_dataloader(digits):
    torch = pytest.importorskip("torch")
    tensors = torch.from_numpy(digits.train.images / np.float32(255)), torch.tensor(digits.train.labels)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*tensors), 50, shuffle=True)
    model = small_cnn()
    history = tipe.Trainer(model, tipe.Adam(0.01), schedule=tipe.Schedule("cosine")).fit(loader, 2, validation=loader)
    assert model.evaluate(loader).accuracy == model.evaluate(digits.train).accuracy == history[-1]["val_accuracy"] > 0.8


class Noisy:
    classes = ("dark", "light")

    def __init__(self):
        self.reads = []

    def __len__(self):
        return 100

    def __getitem__(self, index):
        self.reads.append(index)
        return RANDOM.normal(index % 2, 0.1, (1, 4, 4)), index % 2


def test_the_random_transforms_of_a_dataset_are_never_frozen():
    data, model = Noisy(), tipe.Model([nn.Flatten(), nn.Dense(2)], (1, 4, 4))
    tipe.Trainer(model, tipe.Adam(0.1)).fit(data, 3, 10, progress=False)
    assert data.reads.count(99) == 3
    assert model.classes == data.classes and model.evaluate(data).accuracy == 1
    with pytest.raises(DataError, match=r"random transforms.*Trainer\.fit"):
        tipe.data.load(data)


def test_items_may_be_lists_and_a_list_may_hold_the_items():
    images, labels = batch(small_cnn(), 6)

    class Items:
        def __len__(self):
            return len(images)

        def __getitem__(self, row):
            return [images[row], int(labels[row])]

    def trained(data):
        model = small_cnn()
        tipe.Trainer(model, loss=tipe.CrossEntropy()).fit(data, progress=False)
        return weights_of(model)

    assert trained(Items()) == trained(list(zip(images, labels, strict=True))) == trained((images, labels))
    assert trained([(images, labels), (images[:0], labels[:0])]) == trained([(images, labels)])
    with pytest.raises(DataError, match="only the epoch's number"):
        trained(lambda epoch, size: [(images, labels)])
    Items.__getitem__ = lambda self, row: {"image": images[row], "label": labels[row]}
    with pytest.raises(DataError, match=r"a dict of \['image', 'label'\]"):
        trained(Items())


def test_tensors_that_require_gradients_or_are_bfloat16():
    torch = pytest.importorskip("torch")
    model = tipe.Model([nn.Dense(2, bias=False)], (3,))
    for ones in (torch.ones(2, 3, requires_grad=True), torch.ones(2, 3, dtype=torch.bfloat16)):
        model.load_state_dict({"dense1.weight": ones})
        assert model.predict(ones).tolist() == [[3, 3], [3, 3]]
        assert tipe.Trainer(model, loss=tipe.L1()).step(ones, ones[:, :2]) == 2
        assert nn.parameter(ones).value.sum() == 6
        with pytest.raises(DataError, match="cannot be made into an array"):
            model.predict(list(ones))
