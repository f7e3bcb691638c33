"""The web export in Chromium: its speed beside onnxruntime-web's, and a page's size and time until it is ready."""

import argparse
import functools
import http.server
import shutil
import subprocess
import threading
from pathlib import Path

import numpy as np

import tipe
from benchmarks.nets import tipe_model
from benchmarks.report import heading, row
from tests.helpers.browser import chromium

NETS = ["lenet5", "vgg7", "resnet18@224", "mobilenetv3_large_100"]
PEER = "onnxruntime-web@1.31.1"
FOLDER = Path("build/web").absolute()
OPENINGS = 7


class Quiet(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_: object) -> None:
        pass


def main(nets: list[str]) -> None:
    subprocess.run(["npm", "install", "--silent", "--prefix", FOLDER, PEER], check=True)
    shutil.copy(Path(__file__).with_suffix(".js"), FOLDER)
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Quiet, directory=FOLDER))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    with chromium() as browser:
        print(f"Chromium {browser.version}, {PEER}")
        heading(["net", "ms", "onnxruntime-web, ms", "gain", "page, kB", "as int8, kB", "ready, ms"])
        for net in nets:
            model, page, openings = tipe_model(net), browser.new_page(), []
            for suffix in ("onnx", "mjs"):
                tipe.save(model, FOLDER / f"{net}.{suffix}")
            small, whole = (tipe.export(model, FOLDER / "page.html", precision=p).bytes for p in ("int8", "fp32"))
            for _ in range(OPENINGS):
                page.goto((FOLDER / "page.html").as_uri())
                openings.append(float(page.locator("body[data-ready]").get_attribute("data-ready")))
            page.goto(f"http://127.0.0.1:{server.server_port}/")
            ours, theirs = np.median(page.evaluate("async net => (await import('./web.js')).race(net)", net), axis=0)
            row(net, ours, theirs, f"{theirs / ours:.2f}x", whole / 1e3, small / 1e3, np.median(openings))
            page.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nets", nargs="*", default=NETS)
    main(parser.parse_args().nets)
