"""A user's program, written against the first release. It prints its results as JSON."""

import contextlib
import io
import json

import numpy as np

import tipe
import tipe.errors
import tipe.plots
import tipe.zoo
from tipe import nn
from tipe.cli import main
from tipe.data import Dataset

results = {}
data = tipe.data.load("mnist-sample")
train, validation = data.train.subset(slice(1000)).split(0.1, seed=3)
results["split"] = validation.labels[:20].tolist()

layers = [nn.Conv2d(8, 5, 2), nn.BatchNorm(), nn.SiLU(), nn.AvgPool2d(2), nn.Flatten(), nn.Dropout(0.1), nn.Dense(10)]
model = tipe.Model(layers, (1, 28, 28), seed=1)
loss, augment = tipe.CrossEntropy(0.1, np.linspace(0.5, 2, 10)), tipe.Augment(2, False, 10, 0.1, 0.2)
trainer = tipe.Trainer(model, tipe.AdamW(3e-3), loss=loss, schedule=tipe.Schedule("cosine", 0.1), augment=augment)
trainer.fit(train, 1, 50, validation=validation, checkpoint="run.tipe", progress=False)
trainer = tipe.Trainer.resume("run.tipe")
history = trainer.fit(train, 2, validation=validation, progress=False)
results["history"] = [list(row.values()) for row in history]
evaluation = trainer.model.evaluate(data.test)
results["evaluation"] = [evaluation.accuracy, evaluation.loss, *evaluation.confidence[:5].tolist()]
tipe.plots.confusion(evaluation, "confusion.png")
tipe.plots.mistakes(evaluation, data.test, "mistakes.png")
tipe.save(trainer.model.with_head(3).with_normalization(0.1, 0.3), "model.onnx")
results["onnx"] = tipe.load("model.onnx").predict(data.test.images[:2]).tolist()

x = np.random.default_rng(0).normal(size=(40, 3))
for name, loss, targets in [
    ("mse", tipe.MeanSquaredError(), 50 + 9 * x[:, :2]),
    ("bce", tipe.BinaryCrossEntropy(), x[:, :2] > 0),
    ("one-hot", tipe.MeanSquaredError(), np.int64(x[:, 0] > 0)),
]:
    model = tipe.Model([nn.Dense(2)], (3,))
    history = tipe.Trainer(model, tipe.SGD(0.1), loss=loss).fit(Dataset(x, targets), 3, 16, progress=False)
    evaluation = model.evaluate((x, targets), loss=loss)
    figures = [history[-1]["loss"], history[-1]["accuracy"], evaluation.loss, evaluation.accuracy]
    results[name] = [*figures, *model.predict(x[:2]).ravel().tolist()]


def command(*words):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main([*words, "--json"]) == 0
    return json.loads(printed.getvalue())


run = command("train", "--model", "mlp", "--epochs", "1", "--out", "run", "--no-plots")
results["train"] = [run["test_accuracy"], run["test_loss"], run["best_epoch"], *run["history"][0].values()]
figures = command("eval", "run/model.onnx", "--data", "mnist-sample")
results["eval"] = [figures["accuracy"], figures["images"], figures["classes"][3]["recall"]]
np.savez("two.npz", x=data.test.images[:2])
records = command("predict", "run/best.tipe", "two.npz", "--top", "2")
results["predict"] = [[r["index"], int(r["label"]), r["probability"], r["top"][1]["probability"]] for r in records]
facts = command("inspect", "run/last.tipe")
results["inspect"] = [facts["nodes"], facts["parameters"], facts["run"]["step"], facts["run"]["settings"]["seed"]]
print(json.dumps(results))
