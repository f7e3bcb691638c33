"""What a teacher gives `small`: with ten labels a class and the rest unlabelled; and with all, as a page of int8."""

import argparse
import subprocess
import tempfile
from pathlib import Path

import tipe
from benchmarks.photos import thinned
from benchmarks.report import heading, row

TIMED = """
const model = await (await import(process.argv[1])).load(), input = new Float32Array(3 * 224 * 224);
const times = Array.from({ length: 201 }, () => {
  const start = performance.now();
  model.predict(input);
  return performance.now() - start;
});
console.log(times.sort((a, b) => a - b)[100]);
"""

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--each", nargs="+", type=int, default=[10, 0], help="labels of a class; 0 is all")
    args = parser.parse_args()
    accuracies = ["`small`", "`best --freeze`", "`small`, taught by it", "of the gap", "as an int8 page"]
    heading(["labels a class", *accuracies, "MB", "ms in Node"])
    for each in args.each:
        with tempfile.TemporaryDirectory() as work:
            photos = thinned(args.folder.resolve(), Path(work, "photos"), each)
            quiet = {"plots": False, "progress": False}
            alone = tipe.train(photos, pretrained="small", out=f"{work}/alone", **quiet)
            teacher = tipe.train(photos, pretrained="best", freeze=True, out=f"{work}/teacher", **quiet)
            more = args.folder / "train" if each else None
            taught = tipe.train(
                photos, pretrained="small", teacher=teacher.model, unlabelled=more, out=f"{work}/taught", **quiet
            )
            page = tipe.export(taught.model, f"{work}/page.html", precision="int8", data=photos)
            module = tipe.export(taught.model, f"{work}/model.mjs", precision="int8", data=photos).path
            ms = float(subprocess.check_output(["node", "--input-type=module", "-e", TIMED, Path(module).as_uri()]))
        low, high, found = (run.evaluation.accuracy for run in (alone, teacher, taught))
        shares = (f"{share:.1%}" for share in (low, high, found, (found - low) / (high - low), page.after["accuracy"]))
        row(each or "all", *shares, page.bytes / 1e6, ms)
