"""Times `tipe predict` with a keypoint model on a 640x480 video, as a whole process, with and without --out."""

import argparse
import tempfile
from pathlib import Path

import av
from PIL import Image

from benchmarks.race import environment
from benchmarks.report import fresh, heading, row

SIZE = (640, 480)
FRAME_COUNTS = (300, 3000)  # the second shows that the memory stays flat


def write_video(path: Path, images: list[Path], count: int) -> None:
    """Write an H.264 video of `count` frames, which goes through the images again and again."""
    frames = [Image.open(image).convert("RGB").resize(SIZE) for image in images]
    with av.open(path, "w") as video:
        stream = video.add_stream("h264", 30, options={"preset": "veryfast"})
        stream.width, stream.height = SIZE
        for number in range(count):
            video.mux(stream.encode(av.VideoFrame.from_image(frames[number % len(frames)])))
        video.mux(stream.encode())


def main() -> None:
    """Train on a project for one epoch, and print a row for each length of video."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("project", type=Path, help="keypoints on JPEG frames of 640x480 pixels")
    parser.add_argument("--pretrained", default="small")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        video = Path(work, "video.mp4")
        run = Path(work, "run")
        env = environment("tipe")
        words = ["--data", args.project, "--pretrained", args.pretrained, "--epochs", "1", "--out", run, "--json"]
        fresh("-m", "tipe", "train", *words, env=env)
        heading(["frames", "frames a second", "MB", "with --out", "MB"])
        for count in FRAME_COUNTS:
            write_video(video, sorted(args.project.rglob("*.jpg")), count)
            cells = []
            for options in ([], ["--out", Path(work, "out")]):
                _, seconds, megabytes = fresh(
                    "-m", "tipe", "predict", run / "best.tipe", video, "--json", *options, env=env
                )
                cells += [count / seconds, megabytes]
            row(str(count), *cells)


if __name__ == "__main__":
    main()
