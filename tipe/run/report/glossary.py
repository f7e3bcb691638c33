"""Explains the metrics that a report shows, to a reader who has not met them."""

from collections.abc import Collection

from tipe.evaluation import title_of

MEANINGS = {
    "accuracy": "The share of the predictions that are right.",
    "mean_recall": "The mean of the classes' recalls: the accuracy if all classes were equally common.",
    "calibration_error": "How far the model's confidence is from its accuracy, on average. At 0, predictions with "
    "a confidence of 80% are right 80% of the time.",
    "miou": "The mean of the classes' IoUs. 100% is perfect.",
    "iou": "Intersection over union: the area that a class's true and predicted regions share, divided by the area "
    "that either covers.",
    "map50": "Mean average precision: the mean of the classes' AP50s. 100% is perfect.",
    "map": "The mean of the classes' AP50-95s.",
    "ap50": "Average precision: a class's precision, averaged over all levels of recall. A box is right if its IoU "
    "with an object is at least 50%. IoU, or intersection over union, is the area that two boxes share, divided by "
    "the area that either covers.",
    "ap": "The same, averaged over IoUs from 50% to 95%. It is high only if the boxes fit tightly.",
    "count_mae": "By how many objects an image's counts are off, on average.",
    "f1": "The harmonic mean of precision and recall. It is high only if both are.",
    "average_precision": "A label's precision, averaged over all levels of recall. It needs no threshold.",
    "precision": "Of all that the model predicted as a class, the share that is right.",
    "recall": "Of all that truly belongs to a class, the share that the model found.",
    "mae": "Mean absolute error, in the target's own units.",
    "rmse": "Root mean square error. Large errors weigh more in it than in the MAE.",
    "r2": "The share of the targets' variance that the model explains. 1 is perfect, and 0 is no better than the mean.",
    "psnr": "Peak signal-to-noise ratio, in decibels. It rises by 6 when the pixels' errors halve.",
    "error": "The mean distance from a predicted point to its label, in pixels of the original image.",
    "median_error": "The distance within which half of the points lie. A few gross errors do not move it.",
    "pck": "Percentage of correct keypoints: the share that lie within the stated distance of their labels.",
    "visibility": "The share of the points that the model rightly calls visible or hidden.",
    "baseline": "The score of a trivial predictor that ignores the image. A useful model is clearly better.",
}


def glossary(metrics: Collection[str]) -> str:
    """Return an HTML list that defines those of the `metrics` that need it."""
    entries = [f"<dt>{title_of(name)}</dt><dd>{meaning}</dd>" for name, meaning in MEANINGS.items() if name in metrics]
    return f"<dl>{''.join(entries)}</dl>"
