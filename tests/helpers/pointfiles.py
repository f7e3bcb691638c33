"""Images of a small animal, and its keypoints in each format."""

import json
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

NAMES = ("nose", "leftear", "rightear", "tail")
SHAPE = np.array([[13, 0], [6, -7], [6, 7], [-13, 0]])  # seen from above, facing right
SIZE = (96, 64)


def poses(count, seed=0, turn=180, size=SIZE):
    """The tail is hidden in every fourth."""
    random = np.random.default_rng(seed)
    turns = np.exp(1j * np.radians(random.uniform(-turn, turn, (count, 1))))
    places = SHAPE @ [1, 1j] * turns + random.uniform(17, np.subtract(size, 17), (count, 1, 2)) @ [1, 1j]
    points = np.stack([places.real, places.imag], axis=2).round(2)
    points[3::4, 3] = np.nan
    return points


def picture(points, seed=0, size=SIZE):
    """The two ears look alike."""
    noise = np.random.default_rng(seed).integers(0, 60, (size[1], size[0], 3), np.uint8)
    image = Image.fromarray(noise).resize((4 * size[0], 4 * size[1]))
    pen = ImageDraw.Draw(image)
    for point, colour in zip(4 * points, ["red", "lime", "lime", "dodgerblue"], strict=True):
        if not np.isnan(point).any():
            pen.ellipse([*(point - 12), *(point + 11)], colour)
    return image.reduce(4)


def write_images(folder, points):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for number, pose in enumerate(points):
        picture(pose, number).save(Path(folder, f"img{number:03}.png"))
    return [f"img{number:03}.png" for number in range(len(points))]


def cells(pose):
    return ["" if np.isnan(value) else str(value) for value in pose.ravel()]


def visible(pose):
    return [(name, x, y) for name, (x, y) in zip(NAMES, pose.tolist(), strict=True) if not np.isnan(x)]


def deeplabcut(root, points, separator="/", video="walk"):
    """With a comma as the `separator`, the path has three columns."""
    folder = Path(root, "labeled-data", video)
    gap = ",," if separator == "," else ""
    lines = [
        f"scorer{gap}" + ",me" * 8,
        f"bodyparts{gap}" + "".join(f",{name},{name}" for name in NAMES),
        f"coords{gap}" + ",x,y" * 4,
    ]
    for name, pose in zip(write_images(folder, points), points, strict=True):
        lines.append(",".join([separator.join(["labeled-data", video, name]), *cells(pose)]))
    (folder / "CollectedData_me.csv").write_text("\n".join(lines) + "\n")
    return folder / "CollectedData_me.csv"


def table(root, points):
    lines = ["image," + ",".join(f"{name}_x,{name}_y" for name in NAMES)]
    lines += [",".join([name, *cells(pose)]) for name, pose in zip(write_images(root, points), points, strict=True)]
    Path(root, "points.csv").write_text("\n".join(lines) + "\n")
    return Path(root, "points.csv")


def coco(root, points):
    images = [{"id": n, "file_name": name} for n, name in enumerate(write_images(root, points))]
    rows = np.nan_to_num(np.concatenate([points, 2 + 0 * points[..., :1]], axis=2))
    objects = [
        {"image_id": number, "category_id": 1, "bbox": [1, 1, 50, 50], "keypoints": row.ravel().tolist()}
        for number, row in enumerate(rows)
    ]
    content = {"images": images, "annotations": objects, "categories": [{"id": 1, "name": "mouse", "keypoints": NAMES}]}
    Path(root, "person_keypoints.json").write_text(json.dumps(content))
    return Path(root, "person_keypoints.json")


def yolo(root, points, width=3):
    Path(root, "labels").mkdir(parents=True)
    rows = np.nan_to_num(np.concatenate([points / SIZE, 2 + 0 * points[..., :1]], axis=2))[..., :width]
    for name, row in zip(write_images(Path(root, "images"), points), rows, strict=True):
        Path(root, "labels", name).with_suffix(".txt").write_text(f"0 .5 .5 1 1 {' '.join(map(str, row.ravel()))}\n")
    manifest = f"train: images\nnames: [mouse]\nkpt_shape: [4, {width}]\nkpt_names:\n  0: [{', '.join(NAMES)}]\n"
    Path(root, "data.yaml").write_text(manifest)
    return Path(root, "labels/img000.txt")


def labelme(root, points):
    for name, pose in zip(write_images(root, points), points, strict=True):
        shapes = [{"label": label, "points": [[x, y]], "shape_type": "point"} for label, x, y in visible(pose)]
        shapes.append({"label": "mouse", "points": [[1, 1], [50, 50]], "shape_type": "rectangle"})
        Path(root, name).with_suffix(".json").write_text(json.dumps({"shapes": shapes, "imagePath": name}))
    return Path(root, "img000.json")


def cvat(root, points):
    text = ""
    for name, pose in zip(write_images(root, points), points, strict=True):
        parts = "".join(f'<points label="{label}" outside="0" points="{x},{y}"/>' for label, x, y in visible(pose))
        hidden = '<points label="tail" outside="1" points="5,5"/>' if np.isnan(pose).any() else ""
        text += f'<image name="{name}"><skeleton label="mouse">{parts}{hidden}</skeleton></image>'
    Path(root, "annotations.xml").write_text(f"<annotations>{text}</annotations>")
    return Path(root, "annotations.xml")


def label_studio(root, points):
    tasks = []
    for name, pose in zip(write_images(root, points), points, strict=True):
        values = [{"x": x, "y": y, "width": 0.5, "keypointlabels": [n]} for n, x, y in visible(100 * pose / SIZE)]
        results = [{"original_width": SIZE[0], "original_height": SIZE[1], "value": value} for value in values]
        tasks.append({"data": {"img": name}, "annotations": [{"result": results}]})
    Path(root, "export.json").write_text(json.dumps(tasks))
    return Path(root, "export.json")


WRITERS = {
    "deeplabcut": deeplabcut,
    "three columns": lambda root, points: deeplabcut(root, points, ","),
    "backslashes": lambda root, points: deeplabcut(root, points, "\\"),
    "table": table,
    "coco": coco,
    "yolo": yolo,
    "yolo without visibility": lambda root, points: yolo(root, points, 2),
    "labelme": labelme,
    "cvat": cvat,
    "label studio": label_studio,
}
