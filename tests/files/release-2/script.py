"""A user's program, written against the second release. It prints its results as JSON."""

import contextlib
import io
import json
from pathlib import Path

import numpy as np
from PIL import Image

import tipe
from tipe import nn
from tipe.cli import main


def write_sets():
    """Class folders, a table of two kinds of label for the same pictures, pictures with masks, and a backbone."""
    random, rows = np.random.default_rng(0), ["file,size,tags,batch"]
    for number in range(150):
        kind, size = number % 3, int(random.integers(6, 16))
        pixels, mask = random.integers(0, 160, (36, 40, 3), np.uint8), np.zeros((36, 40), np.uint8)
        top, left = random.integers(4, 18, 2)
        pixels[top : top + size, left : left + size, kind] += 90
        mask[top : top + size, left : left + size] = 1 + (kind == 2)
        name = f"{['red', 'green', 'blue'][kind]}/{number}.png"
        files = {f"photos/{name}": pixels}
        if number < 12:
            files |= {f"marked/images/{number}.png": pixels, f"marked/masks/{number}.png": mask}
        for path, array in files.items():
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(array).save(path)
        rows.append(f"photos/{name},{size + 0.5},{'large' if size > 10 else 'small'};{name[:3]},{number // 5}")
    Path("labels.csv").write_text("\n".join(rows))
    stages = [[nn.Conv2d(width, 3, 2, 1, bias=False), nn.BatchNorm(), nn.ReLU()] for width in (8, 12, 16, 24)]
    tipe.save(tipe.Model([stages, nn.GlobalAvgPool2d(), nn.Flatten(), nn.Dense(7)], (3, 32, 32)), "backbone.tipe")
    small = [nn.Conv2d(6, 3, padding=1), nn.BatchNorm(), nn.ReLU(), nn.Conv2d(4, 3, padding=1)]
    tipe.save(tipe.Model(small, (3, 16, 16)), "marker.tipe")


def command(*words):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main([*words, "--json"]) == 0
    return json.loads(printed.getvalue())


def figures(run):
    return [*run.evaluation.metrics.values(), run.evaluation.loss, *(row["loss"] for row in run.history)]


def results():
    found, quiet = {}, {"plots": False, "progress": False}
    for name, settings in {
        "fine-tuned": {"data": "photos", "pretrained": "backbone.tipe", "epochs": 2},
        "frozen": {"data": "photos", "pretrained": "backbone.tipe", "freeze": (), "epochs": 3, "views": 2},
        "regress": {"data": "labels.csv", "target": "size", "group": "batch", "model": "lenet5", "epochs": 2},
        "multilabel": {"data": "labels.csv", "target": "tags", "task": "multilabel", "model": "mlp", "epochs": 2},
        "segment": {"data": "marked", "model": "marker.tipe", "epochs": 2, "rotate": 10},
        "encoder": {"data": "marked", "pretrained": "backbone.tipe", "freeze": True, "epochs": 1},
    }.items():
        found[name] = figures(tipe.train(**settings, out=name, **quiet))

    model = tipe.load("fine-tuned/best.tipe")
    data = tipe.data.load("photos", model=model)
    images = tipe.data.prepare(model, ["photos/red/0.png", "photos/blue/2.png"])
    found["features"] = model.features(images).ravel().tolist()
    found["explain"] = model.with_image_size(64).explain(images.repeat(2, 2).repeat(2, 3)).ravel().tolist()
    found["head"] = model.with_head(["blue", "pink"]).predict(images).ravel().tolist()
    found["records"] = [record["probability"] for record in model.predict_files("photos/green")[:4]]

    def focal(output, target):
        logs = nn.LogSoftmax()(output)
        return -(target * (1 - logs.exp()) ** 2 * logs).sum()

    trainer = tipe.Trainer(model, loss=focal, rates={"backbone": 0.1}, augment=lambda x, y, random: (1 - x, y))
    found["own"] = [trainer.step(data.train.read(slice(8)), data.train.labels[:8]) for _ in range(3)]

    found["eval"] = [command("eval", "regress/model.onnx", "--data", "labels.csv")[name] for name in ("mae", "images")]
    (record,) = command("predict", "segment/best.tipe", "marked/images/0.png", "--out", "masks")
    found["shares"] = list(record["shares"].values())
    found["export"] = [tipe.export("multilabel/best.tipe", "tags.c", data="labels.csv").after["f1"]]
    found["recipe"] = [tipe.Recipe(epochs=3).epochs, tipe.Recipe().warmup]
    return found


if __name__ == "__main__":
    write_sets()
    print(json.dumps(results()))
